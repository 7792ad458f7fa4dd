"""Attachments of Responses and Messages requests reach the model as text."""

import asyncio
import base64
import json
import zlib

import psutil
import pytest

from data_plane.apis.documents import pdf_worker, reader
from data_plane.apis.documents.attachments import attachments_in
from tests.facade.translating import PNG, chat_engine, chat_of
from tests.harness.waiting import until

UNREADABLE = "could not be read"


def pdf_of(*streams):
    """A PDF with one page for each content stream."""
    kids = " ".join(f"{3 + 2 * page} 0 R" for page in range(len(streams)))
    font = b"/Resources<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [b"<</Type/Catalog/Pages 2 0 R>>"]
    objects.append(f"<</Type/Pages/Kids[{kids}]/Count {len(streams)}>>".encode())
    for stream in map(zlib.compress, streams):
        objects.append(b"<</Type/Page/Parent 2 0 R%b/Contents %d 0 R>>" % (font, len(objects) + 2))
        objects.append(
            b"<</Filter/FlateDecode/Length %d>>stream\n%b\nendstream" % (len(stream), stream)
        )
    pdf, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, content in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(pdf)
        pdf += b"%d 0 obj\n%b\nendobj\n" % (number, content)
    trailer = b"trailer\n<</Size %d/Root 1 0 R>>\nstartxref\n%d\n%%%%EOF\n"
    return pdf + table + trailer % (len(objects) + 1, len(pdf))


def page(text):
    return b"BT /F1 12 Tf (%b) Tj ET\n" % text.encode()


def encoded(content):
    return base64.b64encode(content).decode()


def document(content):
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(content)}
    return {"type": "document", "source": source}


def message_with(*blocks):
    return {"max_tokens": 9, "messages": [{"role": "user", "content": list(blocks)}]}


async def texts_of(*parts):
    body = {"input": [{"role": "user", "content": [{"type": "input_file"} | x for x in parts]}]}
    await reader.DocumentReader().inline(attachments_in(body), "")
    return [part.get("text", part) for part in body["input"][0]["content"]]


def workers():
    children = psutil.Process().children()
    return [x for x in children if x.status() != "zombie" and pdf_worker.__file__ in x.cmdline()]


REPORT = pdf_of(page("Revenue rose"), page("Costs fell"))
REPORT_TEXT = "[Page 1]\nRevenue rose\n\n[Page 2]\nCosts fell"
SLOW = pdf_of(*[page("x") * 200_000] * 20)


async def test_a_pdf_is_read_once_wherever_it_is_attached(site, monkeypatch):
    engine, read_pdf, reads = await chat_engine(site), reader._read_pdf, []
    monkeypatch.setattr(reader, "_read_pdf", lambda pdf: reads.append(pdf) or read_pdf(pdf))
    block = document(REPORT) | {"title": "Report"}
    call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
    body = message_with(block)
    assert (await site.call("POST", "/v1/messages", json=body))[0] == 200
    [first] = chat_of(engine)["messages"]
    assert first == {"role": "user", "content": f"Report\n{REPORT_TEXT}"}

    result = {"type": "tool_result", "tool_use_id": "c", "content": [document(REPORT)]}
    body["messages"] += (
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    )
    assert (await site.call("POST", "/v1/messages", json=body))[0] == 200
    messages = chat_of(engine)["messages"]
    assert (messages[0], messages[-1]["content"]) == (first, REPORT_TEXT)

    data = f"data:application/pdf;base64,{encoded(REPORT)}"
    file = {"type": "input_file", "filename": "a.pdf", "file_data": data}
    items = [
        {"role": "user", "content": [file]},
        {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [file]},
    ]
    assert (await site.call("POST", "/v1/responses", json={"input": items}))[0] == 200
    asked, _, answered = chat_of(engine)["messages"]
    assert asked["content"] == answered["content"] == f"[File: a.pdf]\n{REPORT_TEXT}"
    assert len(reads) == 1


async def test_a_document_that_cannot_be_read_does_not_block_the_conversation(site):
    engine = await chat_engine(site)
    sources = {"type": "url", "url": f"{site.url}/a.pdf"}, {"type": "file", "file_id": "f"}
    blocks = [{"type": "document", "source": source} for source in sources]
    blocks.append({"type": "document", "source": {"type": "content", "content": "Inline"}})
    body = message_with(*blocks, document(b"\0\xff"))
    assert (await site.call("POST", "/v1/messages", json=body))[0] == 200
    prompt = json.dumps(chat_of(engine)["messages"])
    assert prompt.count(UNREADABLE) == 3 and "does not fetch URLs" in prompt and "Inline" in prompt


@pytest.mark.parametrize(
    ("content", "why"), [(b"%PDF-1.4 nothing", "damaged"), (pdf_of(b""), "contains no text")]
)
async def test_the_model_is_told_why_a_pdf_could_not_be_read(content, why):
    [text] = await texts_of({"file_data": encoded(content)})
    assert UNREADABLE in text and why in text


async def test_text_files_and_images_are_passed_on():
    files = encoded("café about %PDF-".encode()), "data:text/plain,a%20b", PNG, "é"
    *passed, invalid = await texts_of(*({"file_data": data} for data in files))
    assert passed == ["café about %PDF-", "a b", {"type": "input_image", "image_url": PNG}]
    assert "not valid base64" in invalid


def test_pages_past_the_limit_are_left_out_with_a_note():
    text = pdf_worker.extract(pdf_of(*(page(f"p{number}") for number in range(1, 203))))
    assert text.endswith("p200\n\n[Only the first 200 of 202 pages were read.]")


async def test_sizes_are_limited_for_each_file_and_each_request(monkeypatch):
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 2 << 20)
    long, large = (encoded(b"a" * size) for size in (pdf_worker.MAX_CHARACTERS + 1, 3 << 20))
    too_large, *cut, over = await texts_of(*({"file_data": x} for x in (large, *[long] * 5)))
    assert "larger than 2 MiB" in too_large and "too many or too large" in over
    assert all(
        text.endswith("a\n\n[The rest of the file is omitted: it is too long.]") for text in cut
    )


@pytest.mark.parametrize("limit", ["CPU_SECONDS", "FILE_SECONDS", "REQUEST_SECONDS"])
async def test_a_slow_pdf_is_stopped(monkeypatch, limit):
    monkeypatch.setattr(reader, limit, 1 if limit == "CPU_SECONDS" else 0.1)
    [text] = await texts_of({"file_data": encoded(SLOW)})
    assert "takes too long" in text
    await until(lambda: not workers())


async def test_slow_pdfs_of_one_key_do_not_hold_up_another_key():
    documents = reader.DocumentReader()
    bodies = [message_with(document(SLOW + b" " * number)) for number in range(6)]
    slow = [asyncio.create_task(documents.inline(attachments_in(x), "one")) for x in bodies]
    await until(workers)
    await documents.inline(attachments_in(body := message_with(document(REPORT))), "another")
    assert body["messages"][0]["content"][0]["source"]["data"] == REPORT_TEXT
    assert not any(task.done() for task in slow) and len(workers()) == 2
    for task in slow:
        task.cancel()
    await until(lambda: not workers())
