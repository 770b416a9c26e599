import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT, mlp, regression


def test_a_log_gets_a_plain_line_an_epoch(capsys):
    history = mlp().fit(*regression(), epochs=3, validation=0.2, metrics=["r2"])
    out, err = capsys.readouterr()
    assert not err
    assert out.replace("\n", "").isprintable()
    assert len(out.splitlines()) == 3
    for epoch, line in enumerate(out.splitlines()):
        _, count, *words = line.split()
        assert count == f"{epoch + 1}/3"
        shown = dict(zip(words[::2], map(float, words[1::2]), strict=True))
        expected = {name: curve[epoch] for name, curve in history.curves.items()}
        assert shown == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("last", [333, 40])
def test_a_long_run_logs_few_lines_and_always_its_last_epoch(capsys, last):
    mlp().fit(*regression(), epochs=333, callbacks=[lambda net, history: len(history.loss) == last])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 21
    assert lines[-1].startswith(f"epoch {last}/333")


def test_quiet_when_asked(capsys):
    mlp().fit(*regression(), verbose=False)
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_a_bar_on_long_work_and_then_one_line():
    termios = pytest.importorskip("termios")
    code = (
        "import time, xpnn;"
        "net = xpnn.Network([xpnn.FCLayer(1, 1)], 'mse', compiled=False);"
        "net.fit([1, 2], [2, 4], epochs=3, callbacks=[lambda *_: time.sleep(0.35)])"
    )
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command, shown = [sys.executable, "-c", code], b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, cwd=ROOT) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
            while chunk := reader.read(4096):  # Linux ends a terminal's output with an error
                shown += chunk
    text = shown.decode()
    assert process.returncode == 0, text
    assert re.search(r"\repoch \d/3: +\d+%\|", text)
    assert text.count("\n") == 1
    assert re.search(r"\repoch 3/3  loss \S+\r\n$", text)
