"""Drives a report in a browser. Usage: page.py [--firefox] [--dark] CHECK FILE [ARGUMENT...] [+ CHECK FILE ...]

A check is a function of one of the modules beside this. Each also fails on a network request, a console error or a
dialog.
"""

import argparse
import itertools
import shutil
from pathlib import Path

import access
import exploring
import graphs
import labels
import totals
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CHECKS = {name: it for module in (access, exploring, graphs, labels, totals) for name, it in vars(module).items()}
SCREEN = {"width": 1366, "height": 768}


def find(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"{names[0]} is not on PATH: run scripts/setup"
    return path


def open_firefox(playwright, is_dark):
    """Playwright drives a stock Firefox through WebDriver BiDi, where only a setting chooses the colours."""
    settings = {"layout.css.prefers-color-scheme.content-override": 0 if is_dark else 1}
    path = find("firefox", "firefox-esr")
    browser = playwright.firefox.launch(channel="moz-firefox", executable_path=path, firefox_user_prefs=settings)
    return browser.new_context(viewport=SCREEN, color_scheme="null")


def open_chromium(playwright, is_dark):
    path = find("chromium", "chromium-browser", "google-chrome")
    browser = playwright.chromium.launch(executable_path=path, args=QUIET)
    permissions = ["clipboard-read", "clipboard-write"]
    return browser.new_context(viewport=SCREEN, color_scheme="dark" if is_dark else "light", permissions=permissions)


def run(context, is_dark, check, file, *arguments):
    page, complaints = context.new_page(), []
    page.on("request", lambda it: it.url.startswith(("file:", "data:")) or complaints.append(it.url))
    page.on("console", lambda it: it.type == "error" and complaints.append(it.text))
    page.on("pageerror", lambda it: complaints.append(str(it)))
    page.on("dialog", lambda it: (complaints.append(it.message), it.dismiss()))
    try:
        page.goto(Path(file).resolve().as_uri())
        if file.endswith(".html") and not complaints:
            page.wait_for_selector("body[data-ready]")
            assert page.evaluate("matchMedia('(prefers-color-scheme: dark)').matches") == is_dark
        CHECKS[check](page, *arguments)
    except Exception as error:
        error.add_note(f"In {check} of {file}")
        raise
    finally:
        assert not complaints, complaints
    page.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--firefox", action="store_true")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("words", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    with sync_playwright() as playwright:
        context = (open_firefox if options.firefox else open_chromium)(playwright, options.dark)
        context.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        for is_separator, words in itertools.groupby(options.words, lambda word: word == "+"):
            if not is_separator:
                run(context, options.dark, *words)


main()
