"""Makes and reads archives with the standard library, as a gateway would."""

import io
import tarfile


def entry(name, content=b"", kind=tarfile.REGTYPE, link="", mode=0o644):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.mode, info.size = kind, link, mode, len(content)
    return info, content


def archive_of(*entries, format=tarfile.PAX_FORMAT, mode="w:gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, format=format) as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def entries_of(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as archive:
        return {it.name: (it, archive.extractfile(it).read() if it.isreg() else b"") for it in archive}


async def saved(session):
    async with session.checkpoint() as archive:
        return b"".join([data async for data in archive])


async def shell(session, script):
    done = await session.exec(["sh", "-ec", script])
    assert done.status == 0, done.stderr
    return done.stdout.decode(errors="backslashreplace").strip()
