"""Makes modules of what the worker sends. This one arrives as text, and starts the rest."""

import marshal
import sys


def install(modules: "list[tuple[str, bytes, bytes, bytes]]") -> None:
    """Each module comes as source, and as bytecode that spares compiling where the Python is the worker's."""
    own_magic = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER
    for name, magic, bytecode, source in modules:
        if name not in sys.modules:
            module = sys.modules[name] = type(sys)(name)
            exec(marshal.loads(bytecode) if magic == own_magic else compile(source, name, "exec"), vars(module))


if __name__ == "__main__":
    sys.modules["plugbox.sandbox.guest.boot"] = sys.modules[__name__]
    install(marshal.loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))))
    sys.modules["plugbox.sandbox.guest.main"].main()
