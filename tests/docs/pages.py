"""The manual's pages, as a Markdown parser sees them."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield token
        yield from token.children or ()


def blocks(page, language):
    return [token for token in tokens(page) if token.type == "fence" and token.info == language]


def with_blocks(language):
    return [page for page in PAGES if blocks(page, language)]


def stem(page):
    return page.stem.lower().replace("-", "_")
