# A worker on http://127.0.0.1:8080, with each session in a container of its own. See docs/http.md.
#   docker compose up --detach --wait
#   docker compose exec worker cat token
# For PostgreSQL in place of SQLite, see docs/store.md.
services:
  worker:
    build:
      context: .
      dockerfile: images/worker/Dockerfile
    image: localhost/plugbox-worker
    pull_policy: build
    ports:
      - 127.0.0.1:${PLUGBOX_PORT:-8080}:8080
    environment:
      # Sandboxes and their volumes are labelled with this path, which tells one stack's from another's.
      PLUGBOX_HOME: &home /var/lib/plugbox/${COMPOSE_PROJECT_NAME}
      # A server of your own, or else that of the profile `postgres` if it has a password, or else SQLite.
      PLUGBOX_WORKER__DATABASE_URL: ${PLUGBOX_WORKER__DATABASE_URL:-${PLUGBOX_POSTGRES_PASSWORD:+postgresql://plugbox@postgres/plugbox}}
      PGPASSWORD: ${PLUGBOX_POSTGRES_PASSWORD:-}
      # Each of these is passed on if it is set.
      PLUGBOX_TOKEN:
      PLUGBOX_WORKER__DATABASE_KEY:
      OPENAI_API_KEY:
      OPENAI_BASE_URL:
      ANTHROPIC_API_KEY:
      ANTHROPIC_BASE_URL:
    working_dir: *home
    volumes:
      - type: volume
        source: home
        target: /var/lib/plugbox
        volume:
          nocopy: true
      - ${PLUGBOX_ENGINE_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    # The socket's group differs from host to host, and its owner does not. Sandboxes never run as root.
    user: "0:0"
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: [/tmp]
    healthcheck:
      test: [CMD, python, -I, -S, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
      interval: 5s
      timeout: 5s
      start_period: 60s
    # Time to drain turns, and then to stop the sandboxes.
    stop_grace_period: 60s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy
        required: false

  postgres:
    profiles: [postgres]
    image: postgres:18
    environment:
      POSTGRES_USER: plugbox
      POSTGRES_PASSWORD: ${PLUGBOX_POSTGRES_PASSWORD:-}
    volumes:
      - postgres:/var/lib/postgresql
    # The image's user `postgres`.
    user: "999:999"
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    read_only: true
    tmpfs: [/tmp, "/var/run/postgresql:uid=999,gid=999"]
    healthcheck:
      # Over TCP, since a temporary server answers on the socket while the database is being made.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, plugbox]
      interval: 2s
      timeout: 5s
      start_period: 60s
    stop_grace_period: 120s
    restart: unless-stopped

volumes:
  home:
  postgres:
