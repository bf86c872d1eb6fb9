"""``mlic-fast serve``."""

from typing import Annotated

from typer import Option

from mlic_fast.cli import console
from mlic_fast.cli.options import EngineName, Half, Port, RunFolder


def serve(
    folder: RunFolder,
    port: Port = 8000,
    host: Annotated[
        str, Option(help="The address to listen on. Anyone who can reach it may ask.")
    ] = "127.0.0.1",
    max_mb: Annotated[int, Option(min=1, help="The largest request, in megabytes.")] = 32,
    half: Half = False,
    engine: EngineName = "auto",
) -> None:
    """Answer POST /predict with a picture's tags, until Ctrl-C."""
    from mlic_fast.cli.opening import note_names, open_run
    from mlic_fast.web.api import api_of
    from mlic_fast.web.server import address_of, listening, server_of

    with listening(host, port) as listener:
        run, address = open_run(folder, half=half, engine=engine), address_of(listener)
        note_names(run)
        app = api_of(run, max_mb * 10**6)
        console.result(f"Serving {folder} at {address}")
        console.note(f"Try: curl -F image=@photo.jpg {address}/predict")
        server_of(app).run([listener])
