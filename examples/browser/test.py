"""Tests the built page in headless Chromium: test.py SITE SCREENSHOT [ONLY]

With ONLY, it runs just the checks whose names contain that.
"""

import base64
import contextlib
import functools
import http.server
import json
import os
import select
import subprocess
import sys
import tempfile
import threading

PATIENCE_SECONDS = 1200
QUIET = "--headless --window-size=1240,1000 --no-first-run --disable-background-networking --disable-component-update --disable-sync --disable-quic"
WEBGPU = "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader"
# Some browsers have no WebGPU at all, and none has it on a page that is not secure.
HIDE_WEBGPU = "delete Navigator.prototype.gpu"


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Tab:
    """One tab, driven over the DevTools protocol."""

    def __init__(self, process):
        self.process, self.unread, self.sent, self.session, self.errors = process, b"", 0, {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ["Page", "Runtime"]:
            self.call(f"{domain}.enable")

    def wait_for(self, wanted):
        while True:
            while b"\0" not in self.unread:
                pipe = self.process.stdout
                more = select.select([pipe], [], [], PATIENCE_SECONDS)[0] and pipe.read(1 << 20)
                self.unread += more or sys.exit("Chromium has stopped answering")
            text, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(text)
            if message.get("method") == "Runtime.exceptionThrown":
                sys.exit("\n".join(self.errors + [json.dumps(message["params"], indent=1)]))
            if message.get("method") == "Runtime.consoleAPICalled":
                self.errors += [str(argument.get("value")) for argument in message["params"]["args"]]
            if wanted(message):
                return message

    def call(self, method, **params):
        self.sent += 1
        request = {"id": self.sent, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        answer = self.wait_for(lambda message: message.get("id") == self.sent)
        return answer["result"] if "result" in answer else sys.exit(f"{method}: {answer}")

    def run(self, url, expression):
        self.call("Page.navigate", url=url)
        self.wait_for(lambda message: message.get("method") == "Page.loadEventFired")
        answer = self.call("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        if "exceptionDetails" in answer:
            sys.exit("\n".join(self.errors + [json.dumps(answer["result"], indent=1)]))
        return answer["result"]["value"]


@contextlib.contextmanager
def chromium():
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*QUIET.split(), *WEBGPU.split(), "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        # Chromium refuses to start as root with its sandbox on.
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        # It takes the protocol on descriptors 3 and 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", os.environ.get("CHROMIUM", "chromium")]
        with subprocess.Popen(command + flags, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            try:
                yield Tab(process)
            finally:
                process.terminate()


def test_training(tab, site, screenshot):
    run = tab.run(site, "import('./page.js').then(page => page.finished)")
    with open(screenshot, "wb") as file:
        file.write(base64.b64decode(tab.call("Page.captureScreenshot")["data"]))
    assert "error" not in run, run
    first, warm, last = (run["steps"][at] for at in [0, 60, -1])
    print(f"The loss went from {first['loss']:.3f} to {last['loss']:.3f}, and {run['timedKernels']} kernels were timed")
    assert first["loss"] > 0.6 and last["loss"] < 0.1
    assert len({step["active"] for step in run["steps"][2:]}) == 1, "active memory is not flat"
    assert (warm["pooled"], warm["buffers"]) == (last["pooled"], last["buffers"]), (warm, last)
    assert run["timedKernels"] > len(run["steps"])


def test_checks(tab, site, only):
    script = f"import('./torch_browser.js').then(async lib => (await lib.default(), lib.check({json.dumps(only)})))"
    # A document of the site's that starts no training.
    lines = tab.run(f"{site}/page.js", script)
    failed = [line for line in lines if not line.startswith("ok ")]
    print(*failed, f"{len(lines) - len(failed)} of {len(lines)} checks passed", sep="\n")
    assert lines and not failed


def test_without_webgpu(tab, site):
    hidden = tab.call("Page.addScriptToEvaluateOnNewDocument", source=HIDE_WEBGPU)
    run = tab.run(site, "import('./page.js').then(page => page.finished)")
    assert "a browser that has WebGPU" in run.get("error", ""), run
    tab.call("Page.removeScriptToEvaluateOnNewDocument", **hidden)


def main(directory, screenshot, only=""):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=directory))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    site = f"http://127.0.0.1:{server.server_port}"
    with chromium() as tab:
        if not only:
            test_without_webgpu(tab, site)
            test_training(tab, site, screenshot)
        test_checks(tab, site, only)


main(*sys.argv[1:])
