# Stands in for postgres:18 where no registry can be reached. It has the same user, paths, variables and stop signal.
ARG BASE
FROM $BASE
# conda's build names its own folder.
ARG PREFIX
COPY conda $PREFIX
COPY entrypoint /usr/local/bin/
USER 0
RUN groupadd --gid 999 postgres && useradd --uid 999 --gid 999 postgres \
 && install --directory --owner postgres --group postgres --mode 1777 /var/lib/postgresql /var/run/postgresql \
 && folder=$PREFIX && while [ "$folder" != / ]; do chmod a+x "$folder"; folder=$(dirname "$folder"); done
ENV PATH=$PREFIX/bin:/usr/local/bin:/usr/bin:/bin PGDATA=/var/lib/postgresql/18/docker PGHOST=/var/run/postgresql
VOLUME /var/lib/postgresql
STOPSIGNAL SIGINT
ENTRYPOINT ["entrypoint"]
CMD []
