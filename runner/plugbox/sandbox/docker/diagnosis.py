"""What the Docker back end needs of the engine, and whether it has it."""

from plugbox.errors import SandboxError
from plugbox.sandbox.backend import Check
from plugbox.sandbox.docker.engine import Engine
from plugbox.sandbox.docker.images import Images
from plugbox.settings import Settings


async def diagnose(engine: Engine, images: Images, settings: Settings) -> list[Check]:
    try:
        info = await engine.call(lambda client: client.info())
        present = await images.inspect(images.name)
    except SandboxError as error:
        cause, _, fix = error.message.partition(". ")
        return [Check("Docker engine", False, cause, fix or None)]
    limits, runtime = settings.limits, settings.docker.runtime or info["DefaultRuntime"]

    def limit(name: str, feature: str, controller: str, amount: str) -> Check:
        if info.get(feature):
            return Check(name, True, f"{amount}, held by cgroup v{info.get('CgroupVersion', 1)}")
        return Check(name, False, "the engine cannot hold it", f"Give the engine the {controller} cgroup controller.")

    known = runtime in info["Runtimes"]
    coming = "pulled" if settings.docker.image else "built"
    return [
        Check("Docker engine", True, f"{info['ServerVersion']} at {engine.host}"),
        Check("runtime", known, runtime, None if known else f"The engine has {', '.join(sorted(info['Runtimes']))}."),
        Check("image", True, images.name if present else f"{images.name}, to be {coming} at first use"),
        limit("memory limit", "MemoryLimit", "memory", f"{limits.memory_bytes >> 20} MiB"),
        limit("process limit", "PidsLimit", "pids", str(limits.processes)),
        limit("CPU limit", "CpuCfsQuota", "cpu", f"{limits.cpus:g} cores"),
    ]
