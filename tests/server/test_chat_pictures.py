"""Pictures in each chat API, sent by its own client."""

import base64

import anthropic
import ollama
import openai
import pictures
import pytest
from pictures import address, picture, saved
from support import serving

import inferry

FILE, QUESTION = saved(picture(0), "JPEG"), "What is this?"
BLOCK = {
    "type": "image",
    "source": {
        "type": "base64",
        "media_type": "image/jpeg",
        "data": base64.b64encode(FILE).decode(),
    },
}
TEXT = {"type": "text", "text": QUESTION}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pictures.save_seeing(folder := tmp_path_factory.mktemp("models") / "eyes", "idefics3")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as served:
        yield served


@pytest.fixture(scope="module")
def expected(folder):
    def ask(file):
        messages = [{"role": "user", "content": [{"type": "image", "image": file}, TEXT]}]
        return generator.chat(messages, max_tokens=16, temperature=0)

    with inferry.Generator(folder) as generator:
        assert ask(FILE).text != ask(saved(picture(4))).text
        return ask(FILE)


def chat(server, url):
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, TEXT]
    return server.client.chat.completions.create(
        model="eyes", messages=[{"role": "user", "content": content}], max_tokens=16, temperature=0
    )


def test_openais_chat(server, expected):
    assert chat(server, address(FILE)).choices[0].message.content == expected.text


def test_openais_responses_keep_the_picture_for_the_next_turn(server, expected):
    content = [
        {"type": "input_image", "image_url": address(FILE)},
        {"type": "input_text", "text": QUESTION},
    ]
    options = {"model": "eyes", "max_output_tokens": 16, "temperature": 0}
    first = server.client.responses.create(input=[{"role": "user", "content": content}], **options)
    assert first.output_text == expected.text
    second = server.client.responses.create(input="And?", previous_response_id=first.id, **options)
    assert second.usage.input_tokens_details.cached_tokens > expected.prompt_tokens - 32


def test_anthropics_messages_and_results(server, expected):
    messages = [{"role": "user", "content": [BLOCK, TEXT]}]
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}

    def count(*blocks):
        result = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, *blocks]}
        more = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        return client.messages.count_tokens(model="eyes", messages=messages + more).input_tokens

    with anthropic.Anthropic(base_url=server.url, api_key="-") as client:
        options = {"max_tokens": 16, "extra_body": {"temperature": 0}}
        answer = client.messages.create(model="eyes", messages=messages, **options)
        assert answer.content[0].text == expected.text
        assert count(BLOCK) > count() + 7 * 9


def test_ollamas_chat_and_generate(server, expected):
    client, options = ollama.Client(server.url), {"temperature": 0, "num_predict": 16}
    messages = [{"role": "user", "content": QUESTION, "images": [FILE]}]
    assert client.chat("eyes", messages, options=options).message.content == expected.text
    assert (
        client.generate("eyes", QUESTION, images=[FILE], options=options).response == expected.text
    )
    context = client.generate("eyes", QUESTION, images=[FILE], options=options).context
    with pytest.raises(ollama.ResponseError, match="tokens of a picture, but not the picture"):
        client.generate("eyes", "And?", context=context)
    assert "vision" in client.show("eyes").capabilities
    with pytest.raises(ollama.ResponseError, match="images needs a chat template"):
        client.generate("eyes", QUESTION, images=[FILE], raw=True)


def test_no_address_is_fetched_and_no_path_opened(server, tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(FILE)
    for url in (f"{server.url}/icon.svg", file.as_uri(), str(file)):
        with pytest.raises(openai.BadRequestError, match=r"content\[0\].*fetches no URL"):
            chat(server, url)
    with pytest.raises(openai.BadRequestError, match="none of the formats"):
        chat(server, address(b"no picture"))
