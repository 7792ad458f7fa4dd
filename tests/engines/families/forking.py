"""Importing an engine takes far longer than starting its frontend, so each server is a fork."""

import os
import signal
import sys
import time
from pathlib import Path

from tests.engines.families.model_folder import write_model


def serve_requests(engine, serve):
    """Run `serve(name, model folder, port)` for each file FAMILY-PORT.start in the given folder.

    The server's process id and output go to FAMILY-PORT.pid and FAMILY-PORT.log.
    """
    folder, base_tokenizer = map(Path, sys.argv[1:])
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        for request in folder.glob("*.start"):
            request.unlink()
            if os.fork():
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            log = os.open(request.with_suffix(".log"), os.O_WRONLY | os.O_CREAT)
            for stream in (1, 2):
                os.dup2(log, stream)
            request.with_suffix(".pid").write_text(str(os.getpid()))
            name, port = request.stem.split("-")
            write_model(folder / name, name, engine, base_tokenizer)
            serve(name, str(folder / name), port)
            return
        time.sleep(0.05)
