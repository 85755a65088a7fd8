"""The review pages, as a browser shows them."""

import io
import os
import re
from collections.abc import Sequence

import pytest
from PIL import Image
from support.clips import write_clip

from cineloom.tools.prepare import review
from cineloom.tools.prepare.review import write_review

MARKUP = '</p><script>document.title="x"</script><img src=x onerror=alert(1)> & "quotes" {{ 1 }} \u732b'
NAME = "<u onmouseover=alert(1)>a #1?&amp;'\"%41.webm"


def jpeg():
    Image.new("RGB", (192, 108), "teal").save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


STILLS = [jpeg()] * 3


def shot(number=0, **changes):
    row = {"path": "/raw/reel.mp4", "start": 6.0 * number, "end": 6.0 * number + 6, "crop": [0, 0, 640, 360]}
    row |= {"width": 640, "height": 360, "caption": f"shot {number}", "captioned_by": "some/model"}
    return row | {"motion": 0.25, "sharpness": 1234.5, "exposure": 0.5} | changes


def pages(folder):
    return {path.name for path in (folder / "review").iterdir()}


@pytest.fixture
def page(browser):
    """On a phone. It must load nothing but the pages themselves, and complain of nothing."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url)
    )
    page.on("console", lambda message: faults.append(message.text))
    yield page
    page.close()
    assert not faults


def test_the_summary_leads_to_every_shot_without_scripts(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "SHOTS_PER_PAGE", 10)
    dropped = [shot(n, reason=("too short", "black", "black")[n % 3], detail=f"why {n}") for n in range(18)]
    dropped.append({"path": "/raw/bad.mp4", "start": None, "reason": "unreadable", "detail": "It is empty."})
    write_review(tmp_path, [shot(n) for n in range(25)], dropped, lambda row: [])
    page = browser.new_page(java_script_enabled=False, viewport={"width": 360, "height": 400})
    page.goto((tmp_path / "review.html").as_uri())

    def texts(selector):
        return [" ".join(text.split()) for text in page.locator(selector).all_text_contents()]

    def follow(link):
        with page.expect_navigation():
            link.click()

    def on_all_pages(selector):
        found = texts(selector)
        while page.locator("[rel=next]").count():
            follow(page.locator("[rel=next]").first)
            found += texts(selector)
        return found

    assert texts("#totals") == ["25 shots kept, 2.5 min of 4.3 min. 19 dropped."]
    assert texts(".groups a") == ["kept 25 2.5 min", "black 12 1.2 min", "too short 6 36.0 s", "unreadable 1"]
    assert on_all_pages(".caption") == [f"shot {n}" for n in range(25)]
    assert texts(".number")[-1] == "#25"
    for reason in ("black", "too short", "unreadable"):
        follow(page.locator(".groups a", has_text=reason))
        assert on_all_pages(".why") == [
            f"{reason} {row['detail']}" for row in dropped if row["reason"] == reason
        ]
    follow(page.locator(".groups .kept"))
    assert page.url == (tmp_path / "review.html").as_uri()
    page.close()


def test_a_shot_shows_its_crop_and_scores_and_its_link_plays_the_span(page, tmp_path):
    clip = write_clip(tmp_path / NAME, 32, codec="libvpx")
    rows = [
        shot(path=str(clip), start=1.5, end=2.0, crop=[160, 36, 320, 270]),
        shot(start=3599.9996, end=36610.25),
    ]
    write_review(tmp_path, rows, [], lambda row: STILLS)
    page.goto((tmp_path / "review.html").as_uri())
    first, second = page.locator("article").all()

    shown = " ".join(first.inner_text().split())
    assert (
        "Captioned by some/model motion 0.250 sharpness 1,234 exposure 0.500 cropped to 320\u00d7270" in shown
    )
    assert "1:00:00.000 \u2013 10:10:10.250" in second.inner_text() and not second.locator(".crop").count()
    assert first.locator("img").evaluate_all("all => all.map(one => one.naturalWidth)") == [192] * 3
    picture, crop = (first.locator(name).first.bounding_box() for name in ("img", ".crop"))
    place = [(crop["x"] - picture["x"]) / picture["width"], (crop["y"] - picture["y"]) / picture["height"]]
    sides = [crop[side] / picture[side] for side in ("width", "height")]
    assert [*place, *sides] == pytest.approx([0.25, 0.1, 0.5, 0.75], abs=0.01)

    with page.expect_navigation(wait_until="commit"):
        first.locator(".span").click()
    page.wait_for_function("(video = document.querySelector('video')) && video.paused && video.played.length")
    played = page.locator("video").evaluate("video => [video.played.start(0), video.played.end(0)]")
    assert played[0] == pytest.approx(1.5, abs=0.01) and 2 <= played[1] < 4


def test_captions_and_names_stay_text_and_within_the_screen(page, tmp_path):
    rows = [
        shot(path=f"/raw/{NAME}", caption=MARKUP, captioned_by=MARKUP),
        shot(path=os.fsdecode(b"/raw/caf\xe9.mp4"), caption="\u05e9\u05dc\u05d5\u05dd\x00\ud800"),
        shot(path="/raw/a\u202e4pm.exe", caption="", captioned_by=None),
        shot(path=f"/{'d' * 250}/{'n' * 250}.mp4", caption="w" * 5000, width=10, height=2000, crop=None),
    ]
    write_review(tmp_path, rows, [shot(reason="../<u>", detail=MARKUP)], lambda row: STILLS[:1])
    page.goto((tmp_path / "review.html").as_uri())

    assert page.locator(".caption").all_text_contents() == [
        MARKUP,
        "\u05e9\u05dc\u05d5\u05dd\\x00\\ud800",
        "w" * 5000,
    ]
    assert page.locator(".name").all_text_contents()[:3] == [NAME, "caf\\xe9.mp4", "a\\u202e4pm.exe"]
    assert page.locator(".span").nth(1).get_attribute("href") == "file:///raw/caf%E9.mp4#t=0.000,6.000"
    assert page.locator(".caption").nth(1).evaluate("one => getComputedStyle(one).direction") == "rtl"
    assert page.locator("script, u").count() == 0 and page.locator("img").count() == 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert all(card.bounding_box()["height"] < 600 for card in page.locator("article").all())
    page.locator(".groups .dropped").click()
    assert page.locator(".why").text_content() == f"../<u> {MARKUP}" and not page.locator("script, u").count()


def test_a_second_call_removes_its_stale_pages_and_nothing_else(tmp_path):
    dropped = [shot(reason=reason, detail="") for reason in ("black", "too short", "too-short")]
    write_review(tmp_path, [shot()] * 201, dropped, lambda row: [])
    assert len(pages(tmp_path)) == 5
    (tmp_path / "review/notes.html").touch()
    write_review(tmp_path, [shot()] * 200, dropped[:1], lambda row: [])
    assert pages(tmp_path) == {"kept-2.html", "dropped-black-1.html", "notes.html"}
    write_review(tmp_path, [], [], lambda row: [])
    assert pages(tmp_path) == {"notes.html"} and "No shot was kept" in (tmp_path / "review.html").read_text()


def test_stills_are_asked_for_in_order_and_pages_are_written_as_they_fill(tmp_path, monkeypatch):
    class Lazy(Sequence):
        def __len__(self):
            return 600

        def __getitem__(self, index):
            return shot(range(600)[index], reason=("black", "frozen")[index % 2], detail="")

    def stills(row):
        asked.append(row["start"] / 6)
        assert len(asked) - 2 * len(pages(tmp_path)) <= 4
        return []

    asked = []
    monkeypatch.setattr(review, "SHOTS_PER_PAGE", 2)
    write_review(tmp_path, [], Lazy(), stills)
    assert asked == list(range(600))
    offered = re.findall(r"black-(\d+)\.html", (tmp_path / "review/dropped-black-20.html").read_text())
    assert set(map(int, offered)) == {1, 10, 18, 19, 20, 21, 22, 30, 120, 150}
