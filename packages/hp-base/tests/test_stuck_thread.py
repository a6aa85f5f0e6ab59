import subprocess
import sys

SCRIPT = """
import sys, threading, time
from hp_base import supervised

threading.Thread(target=supervised, args=[threading.Event().wait, 0.01], daemon=True).start()
time.sleep(0.7)
sys.setprofile(lambda *_: None)
(lambda: None)()
"""


def test_a_thread_that_cannot_be_interrupted_does_not_hang_a_profiler():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, timeout=8)
