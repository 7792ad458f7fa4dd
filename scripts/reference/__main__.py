from scripts.reference.pages import PAGES, rewritten

for page in PAGES:
    page.write_text(rewritten(page))
