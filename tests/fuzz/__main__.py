"""Coverage-guided fuzzing: ``python -m tests.fuzz TARGET FOLDER [--inputs N]``.

It needs the ``fuzz`` extra. The corpus grows in FOLDER/corpus, from which a later run goes on.
Each kind of fault leaves its input and its traceback in FOLDER/findings. An input may take
SECONDS of CPU time and MEMORY bytes, and may not open a socket, start a process or unpickle.
"""

import argparse
import functools
import hashlib
import os
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import atheris

instrumented = functools.partial(atheris.instrument_imports, include=["mlic_fast"])
with instrumented():
    from tests.fuzz.mutate import change_value, change_word
    from tests.fuzz.targets import PACKAGE, TARGETS, run_input

SECONDS, MEMORY = 10, 3 * 2**30
FORBIDDEN = (
    "socket.",
    "subprocess.",
    "os.system",
    "os.exec",
    "os.posix_spawn",
    "pickle.find_class",
)


class Overstep(BaseException):
    """No handler in the package can take it for a bad file."""


def confine():
    def on_event(event, _):
        if event.startswith(FORBIDDEN):
            raise Overstep(event)

    def on_timer(*_):
        raise Overstep(f"more than {SECONDS} s")

    sys.addaudithook(on_event)
    signal.signal(signal.SIGPROF, on_timer)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, mapped + MEMORY))


def mutate(seeds, data, max_size, seed):
    draw = random.Random(seed)
    if draw.random() < 0.3:  # the corpus drops a seed that covers nothing new by itself
        data = draw.choice(seeds)
    head, content = data[:2], data[2:]
    if draw.random() < 0.1:
        head = head[:1] + draw.randbytes(1)
    changed = change_value(content, draw) if draw.random() < 0.85 else None
    if changed is None and draw.random() < 0.5:
        changed = change_word(content, draw)
    if changed is None:
        changed = atheris.Mutate(content or b"a", max_size)
    return (head + changed)[:max_size]


def record(findings, data, error):
    """Keep the shortest input for each type of exception and line of the package."""
    cause = error.__cause__ if isinstance(error, ValueError) and error.__cause__ else error
    frames = traceback.extract_tb(cause.__traceback__)
    frame = [f for f in frames if PACKAGE in Path(f.filename).parents][-1:] or frames[-1:]
    path = findings / f"{type(cause).__name__}-{Path(frame[0].filename).stem}-{frame[0].lineno}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        text = "".join(traceback.format_exception(error))
        path.with_suffix(".txt").write_text(text, errors="backslashreplace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--inputs", type=int, default=10_000)
    arguments, for_libfuzzer = parser.parse_known_args()
    corpus, findings = arguments.folder / "corpus", arguments.folder / "findings"
    scratch = arguments.folder.resolve() / "scratch" / "files"  # readers look in its parent too
    for folder in (corpus, findings):
        folder.mkdir(parents=True, exist_ok=True)

    warnings.simplefilter("ignore")
    with instrumented():
        slots = TARGETS[arguments.target]()
        for slot in slots:  # whatever is imported on first use, before the limits
            slot.run(scratch, slot.seeds[0])
    seeds = [bytes([index, 0]) + seed for index, slot in enumerate(slots) for seed in slot.seeds]
    for data in seeds:
        (corpus / hashlib.sha256(data).hexdigest()[:16]).write_bytes(data)

    def one_input(data):
        try:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            run_input(slots, scratch, data)
        except (Exception, Overstep) as error:
            record(findings, data, error)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    flags = [f"-runs={arguments.inputs}", "-max_len=16000", "-len_control=0"]
    # Its own limits end the run, and so only catch what native code does past the ones above.
    flags += ["-timeout=120", "-rss_limit_mb=6000", f"-artifact_prefix={findings}/"]
    atheris.Setup(
        [sys.argv[0], corpus.as_posix(), *flags, *for_libfuzzer],
        one_input,
        custom_mutator=lambda *arguments: mutate(seeds, *arguments),
    )
    confine()
    atheris.Fuzz()


if __name__ == "__main__":
    main()
