"""Headless Chromium shows the status page during a training run."""

import json
import signal
import urllib.parse

import pytest

from browser import Browser
from watched import AWKWARD_NAME, Watched, drift

TOKEN = "token-of-the-reader"
STEP = "Number(document.querySelector('.figures dd')?.innerText.replaceAll(',', ''))"


@pytest.fixture
def browser(processes, tmp_path):
    started = Browser(processes, tmp_path)
    yield started
    started.close()


def test_the_page_follows_a_run_whose_name_is_markup(browser, processes, build_dir, tmp_path):
    (tmp_path / "tokens").write_text(TOKEN)
    cluster = Watched(processes, build_dir, token_file=tmp_path / "tokens")
    workers = cluster.train(tmp_path, AWKWARD_NAME, 2, token=TOKEN)
    error = drift(cluster.replicated_job(2, token=TOKEN))
    workers.wait_for_lines(5)

    # The list of jobs, with the token as a password.
    browser.open(f"http://reader:{TOKEN}@{cluster.http}/")
    assert browser.text("#jobs td a") == AWKWARD_NAME
    assert browser.text("#errors li p") == error.message

    # Its link leads to the job, whose two curves are drawn.
    browser.open(browser.evaluate("document.querySelector('#jobs td a').href"))
    assert browser.text("h1") == AWKWARD_NAME
    for rank in workers.ranks:
        assert str(rank.pid) in browser.text("#members")
    boxes = browser.evaluate(
        "[...document.querySelectorAll('.plot .line')].map(p => p.getBoundingClientRect().toJSON())"
    )
    assert [box["width"] > 300 and box["height"] > 5 for box in boxes] == [True, True], boxes

    # It refreshes in place, and shows what the worker logged.
    first = browser.evaluate(f"window.same = true; {STEP}")
    browser.wait_for(f"window.same && {STEP} > {first}")
    step, loss = browser.evaluate(
        f"[{STEP}, Number(document.querySelectorAll('.figures dd')[1].innerText)]"
    )
    workers.wait_for_lines(step)
    logged = json.loads(workers.log.read_text().splitlines()[step - 1])
    assert loss == pytest.approx(logged["loss"], rel=1e-3)
    assert browser.screenshot().startswith(b"\x89PNG")

    # On a phone in dark mode.
    background = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]"
    assert int(browser.evaluate(background)) > 200
    browser.resize(360, 740, "dark")
    assert int(browser.evaluate(background)) < 50
    assert browser.evaluate("document.documentElement.scrollWidth") <= 360

    # Nothing ran that should not, nothing was blocked, and nothing came from elsewhere.
    assert browser.evaluate("[window.ran, document.images.length]") == [None, 0]
    assert not browser.reported("Runtime.exceptionThrown")
    assert not browser.reported("Log.entryAdded")
    urls = [sent["request"]["url"] for sent in browser.reported("Network.requestWillBeSent")]
    assert {urllib.parse.urlsplit(url).netloc.rpartition("@")[2] for url in urls} == {cluster.http}

    # The policy would stop a script that got into the page.
    browser.evaluate(
        "document.body.append(Object.assign(document.createElement('script'), {text: 'ran = 1'}))"
    )
    assert browser.evaluate("window.ran") is None

    # Without its coordinator it keeps what it last knew, and says so.
    cluster.coordinator.send_signal(signal.SIGKILL)
    browser.wait_for("!document.getElementById('stale').hidden")
    assert "does not answer" in browser.text("#stale")
    assert browser.text("h1") == AWKWARD_NAME
