"""A launcher like srun, whose workers are forks of a server that has imported torch already.

python warm_launcher.py serve SOCKET [MODULE ...]
python warm_launcher.py SOCKET RANKS SCRIPT [ARGUMENT ...]
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile


def serve(address):
    for module in sys.argv[3:]:
        importlib.import_module(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        print("ready", flush=True)
        while True:
            with server.accept()[0] as connection:
                if not os.fork():
                    work(connection)


def work(connection):
    message, (output,), *_ = socket.recv_fds(connection, 2**20, 1)
    sys.argv, environment = json.loads(message)
    os.environ.update(environment)
    tempfile.tempdir = None
    os.dup2(output, 1), os.dup2(output, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.alarm(120)
    if not sys.argv[0].endswith(".py"):
        connection.send(b"%d" % subprocess.call(sys.argv))
        os._exit(0)
    sys.path.insert(0, environment["PYTHONPATH"].split(os.pathsep)[0])
    sys.modules.pop("sitecustomize", None)
    try:
        import sitecustomize  # noqa: F401

        runpy.run_path(sys.argv[0], run_name="__main__")
        connection.send(b"0")
    except SystemExit:
        connection.send(b"0")
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


@contextlib.contextmanager
def serving(*modules):
    """Gives the start of a command, to which the ranks and the script are added."""
    with tempfile.TemporaryDirectory() as folder:
        launcher, address = [sys.executable, __file__], f"{folder}/socket"
        command = [*launcher, "serve", address, *modules]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
            try:
                assert server.stdout.readline() == b"ready\n"
                yield [*launcher, address]
            finally:
                server.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def launch(address, ranks, *argv):
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks}
    connections = [socket.socket(socket.AF_UNIX) for _ in range(int(ranks))]
    for rank, connection in enumerate(connections):
        own = {**group, "RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks != "1" else {}
        connection.connect(address)
        socket.send_fds(connection, [json.dumps([argv, {**os.environ, **own}]).encode()], [1])
    sys.exit(any(connection.recv(1) != b"0" for connection in connections))


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "serve" else launch(*sys.argv[1:])
