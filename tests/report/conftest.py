import json
import os
import shutil
import subprocess

import matplotlib
import pytest

matplotlib.use("agg")

_OFFLINE = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ^NOTFOUND",
]


@pytest.fixture
def pyplot():
    import matplotlib.pyplot

    yield matplotlib.pyplot
    matplotlib.pyplot.close("all")


class Browser:
    """Headless Chromium with no network, driven by its DevTools protocol over two pipes."""

    def __init__(self, profile):
        root = os.geteuid() == 0
        line = ["unshare", "-n" if root else "-cn", "chromium", *_OFFLINE, *["--no-sandbox"] * root]
        line += [f"--user-data-dir={profile}", "--remote-debugging-pipe", "about:blank"]
        # Chromium reads commands on descriptor 3 and answers on 4.
        shell = ["sh", "-c", 'exec timeout -k 5 600 "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self._process = subprocess.Popen([*shell, *line], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._unread, self._count, self._session, self.events = b"", 0, {}, []
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def send(self, method, **params):
        self._count += 1
        command = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._receive()).get("id") != self._count:
            pass
        assert "error" not in answer, answer
        return answer["result"]

    def seen(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open(self, page, width=1366, height=768):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.send("Page.navigate", url=page.as_uri())
        while not self.seen("Page.loadEventFired"):
            self._receive()
        self.settle()

    def value(self, script):
        answer = self.send("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def settle(self):
        self.value("""new Promise((done, fail) => {
            setInterval(() => document.querySelector('[aria-busy=true]') || done(), 10);
            setTimeout(() => fail('the map was never drawn'), 30000) })""")

    def choose(self, select, index):
        self.value(f"{select}.selectedIndex = {index}; {select}.dispatchEvent(new Event('change'))")
        self.settle()

    def point(self, selector, x=0.5, y=0.5):
        """Move the mouse to a share of an element's width and height."""
        box = self.value(f"""{{ const element = document.querySelector({json.dumps(selector)});
            element.scrollIntoView({{block: 'center', inline: 'center'}});
            element.getBoundingClientRect().toJSON() }}""")
        place = {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}
        self.send("Input.dispatchMouseEvent", type="mouseMoved", **place)
        return place

    def click(self, selector):
        place = self.point(selector)
        for kind in ("mousePressed", "mouseReleased"):
            self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def close(self):
        self._process.terminate()
        self._process.communicate()


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    probe = ["unshare", "-n" if os.geteuid() == 0 else "-cn", "true"]
    if not (shutil.which("chromium") and shutil.which("unshare") and not subprocess.call(probe)):
        absent = pytest.fail if os.environ.get("SKYSIFT_REQUIRE_SERVICES") else pytest.skip
        absent("this needs chromium, and unshare to keep it off the network")
    running = Browser(tmp_path_factory.mktemp("chromium"))
    yield running
    running.close()
