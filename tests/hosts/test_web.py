"""The npm package in Node, and its page in Chromium."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from probe_rt import Judge
from tests.helpers.hosts import (
    BUILD,
    UNUSUAL_TEXTS,
    encode_jsonl,
    get_node_command,
    require_build_artifact,
    run_program,
)


@pytest.fixture
def site_directory(tmp_path):
    return shutil.copytree(require_build_artifact("web"), tmp_path / "site")


@pytest.fixture
def open_page(site_directory, page):
    """Return a function that loads the page with a packed file, and returns the list of all later requests."""

    def load_judge(packed_file):
        shutil.copy(packed_file, site_directory / "judge.onnx")
        handler = partial(SimpleHTTPRequestHandler, directory=site_directory)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            page.wait_for_selector("button:enabled, #status:has-text('Error')")
            server.shutdown()
        requests = []
        page.context.on("request", lambda request: requests.append(request.url))
        return requests

    return load_judge


def test_page_shows_pythons_scores_and_makes_no_request(open_page, page, tiny_packed_file):
    requests = open_page(tiny_packed_file)
    row = {"question": "river", "response": "good good stone"}
    for name, text in row.items():
        page.fill(f"[name={name}]", text)
    page.click("button")
    page.wait_for_selector("meter")
    (expected,) = Judge(tiny_packed_file).score([row])
    assert page.locator("output").first.text_content() == f"{expected['grade_score']:.2f} of 5"
    assert page.locator("textarea:visible").count() == 3
    assert len(page.workers) == 1
    assert requests == []


def test_page_with_groundedness_marks_the_unsupported_sentence(open_page, page, pack_starter):
    open_page(pack_starter("groundedness"))
    response = "😀 You can return it within 30 days of delivery. A <b>courier</b> will collect it for free."
    page.fill("[name=response]", response)
    page.click("button")
    page.wait_for_selector("#evidence")
    page.screenshot(path=BUILD / "web.png", full_page=True)
    assert page.text_content("#marked-response") == response
    assert page.locator("mark").all_text_contents() == ["A <b>courier</b> will collect it for free."]


def test_score_in_chromium_on_unusual_text_equals_pythons(open_page, page, tiny_packed_file):
    open_page(tiny_packed_file)
    rows = [{"context": [text, "stone"], "response": text} for text in UNUSUAL_TEXTS]
    actual = page.evaluate("rows => Promise.all(rows.map(judge.score))", rows)
    assert actual == [pytest.approx(scores, abs=1e-3) for scores in Judge(tiny_packed_file).score(rows)]


def test_score_after_close_is_rejected(open_page, page, tiny_packed_file):
    open_page(tiny_packed_file)
    script = """async () => {
        const pending = judge.score({ response: "a" });
        judge.close();
        const results = await Promise.allSettled([pending, judge.score({ response: "a" })]);
        return results.map(({ reason }) => reason.message);
    }"""
    assert page.evaluate(script) == ["The judge is closed. Open it again."] * 2


def test_page_with_corrupt_file_shows_the_error(open_page, page, corrupt_packed_files):
    path, message = corrupt_packed_files[2]
    open_page(path)
    assert message in page.text_content("#status")


def test_open_judge_in_node_with_corrupt_file_names_the_cause(corrupt_packed_files):
    for path, message in corrupt_packed_files:
        result = run_program(*get_node_command(), path)
        assert result.returncode == 1
        assert message in result.stderr


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answer": "a"}, "requires a response"),
        ({"response": {"text": "a"}}, "The response is not text"),
        ({"response": "a" * 4_000_001}, "the limit is 4,000,000"),
        ("a", "Give a row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_score_in_node_with_invalid_row_names_the_cause(tiny_packed_file, row, message):
    result = run_program(*get_node_command(), tiny_packed_file, stdin=encode_jsonl([row]))
    assert result.returncode == 1
    assert message in result.stderr
