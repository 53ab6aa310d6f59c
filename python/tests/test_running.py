"""A long job shares the process: with other threads, with Ctrl-C and with a progress function."""

import multiprocessing
import os
import signal
import threading
from pathlib import Path

import pytest

import narrowcast


def test_progress_comes_in_order_on_the_calling_thread(source, texts):
    seen = []

    def note(progress):
        assert threading.current_thread() is threading.main_thread()
        seen.append(progress)

    narrowcast.convert(source, "out", scheme="mxfp4", progress=note)
    done = [progress.done for progress in seen]
    assert done == sorted(done) and done[0] == 0 and done[-1] == seen[-1].total > 0
    seen.clear()
    narrowcast.verify(source, "out", text=texts, progress=note)
    assert [progress.stage for progress in seen] == ["layer 0", "layer 1", "logits"]


def test_other_threads_run_meanwhile(source, texts):
    """The job reads a pipe that only another Python thread fills, so it would never end if it kept the GIL."""
    os.mkfifo("pipe.txt")
    writer = threading.Thread(target=Path("pipe.txt").write_text, args=[" ".join(texts)], daemon=True)
    writer.start()
    assert narrowcast.verify(source, source, text="pipe.txt").text.tokens == 360


@pytest.mark.parametrize("exception", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_calibration_continues_to_the_same_bytes(llama, texts, files_of, exception):
    options = {"scheme": "mxfp4", "calibration": texts}
    source = llama("deep", layers=4)
    # A shell starts a background job with SIGINT ignored, and Python then sets no handler.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupt(progress):
        if progress.stage == "layer 2":
            signal.raise_signal(signal.SIGINT) if exception is KeyboardInterrupt else 1 / 0

    with pytest.raises(exception):
        narrowcast.convert(source, "out", **options, progress=interrupt)
    assert not Path("out/config.json").exists()
    assert narrowcast.convert(source, "out", **options).outcome == "written"
    narrowcast.convert(source, "whole", **options)
    assert files_of("out") == files_of("whole")


def test_ctrl_c_needs_no_progress_function(source, texts):
    """The job is held at its data until the signal has been handled, and must then write nothing."""
    os.mkfifo("pipe.txt")
    handled = threading.Event()

    def interrupt(*_):
        handled.set()
        raise KeyboardInterrupt

    def feed():
        with open("pipe.txt", "w") as pipe:
            os.kill(os.getpid(), signal.SIGINT)
            handled.wait()
            pipe.write(" ".join(texts))

    earlier = signal.signal(signal.SIGINT, interrupt)
    threading.Thread(target=feed, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        narrowcast.convert(source, "out", scheme="mxfp4", calibration="pipe.txt", length=30)
    signal.signal(signal.SIGINT, earlier)
    assert not Path("out/config.json").exists()


def convert_and_finish(out):
    narrowcast.convert("source", out, scheme="mxfp4", part="0/1")
    return narrowcast.finish(out).files


def test_a_forked_child_can_work_too(source):
    expected = convert_and_finish("parent")
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(convert_and_finish, ["child"]).get(timeout=120) == expected
