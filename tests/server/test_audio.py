"""Recordings through OpenAI's client, and from the shell."""

import base64
import json
import subprocess

import numpy as np
import openai
import pytest
from sounds import SENTENCE, WHISPER, encoded, likeness, speech
from support import INFERRY, serving, wait_until


@pytest.fixture(scope="module")
def server():
    with serving(WHISPER, "--precision", "int8") as served:
        yield served


@pytest.fixture(scope="module")
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio


@pytest.fixture(scope="module")
def file():
    return "clip.mp3", encoded(speech(), "mp3", "libmp3lame")


@pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls translations
def test_each_format_has_the_same_words(audio, server, file):
    def ask(**options):
        return audio.transcriptions.create(model="whisper-1", file=file, **options)

    text = ask().text
    assert likeness(text, SENTENCE) > 0.5
    assert ask(response_format="text", temperature=0, language="en") == f"{text}\n"
    verbose = ask(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.segments[0].text.strip()) == ("en", text)
    assert ask(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert ask(response_format="vtt").endswith(f"\n{text}\n\n")
    *deltas, done = ask(stream=True)
    assert "".join(each.delta for each in deltas) == done.text == text
    assert likeness(audio.translations.create(model="whisper-tiny", file=file).text, SENTENCE) > 0.5
    address = f"data:audio/mpeg;base64,{base64.b64encode(file[1]).decode()}"
    answer = server.http.post("/v1/audio/transcriptions", json={"file": address})
    assert answer.json() == {"text": text}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"file": b"RIFF"}, "isn't WAV"),
        ({"file": b"RIFF", "stream": True}, "isn't WAV"),
        ({"language": "xx"}, "language must be one of"),
        ({"temperature": 2}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"response_format": "srt", "stream": True}, "can be streamed"),
    ],
)
def test_a_bad_request_is_told_its_cause(options, cause, audio, file):
    with pytest.raises(openai.BadRequestError, match=cause):
        audio.transcriptions.create(**{"model": "whisper-tiny", "file": file, **options})


@pytest.mark.parametrize(
    "body",
    [{"json": {"file": "/etc/passwd"}}, {"json": []}, {"content": b"RIFF"}, {"data": {"a": "b"}}],
)
def test_a_request_without_a_recording_is_refused(body, server):
    assert server.http.post("/v1/audio/transcriptions", **body).status_code == 400


def test_a_client_that_leaves_stops_the_work(audio, server):
    sound = np.concatenate([speech(), np.zeros(25 * 16_000, np.float32)])
    long = encoded(np.tile(sound, 40), "flac", "flac")

    def heard():
        return server.metric("inferry_prompt_tokens_total", model=WHISPER)

    before = heard()
    with audio.transcriptions.create(model=WHISPER, file=long, stream=True) as stream:
        assert next(stream).type == "transcript.text.delta"
    labels = {"route": "/v1/audio/transcriptions", "status": "499"}
    wait_until(lambda: server.metric("inferry_http_requests_total", **labels))
    assert heard() - before < 20 * 2 * 1500


def test_a_folder_is_answered_and_a_bad_file_fails_alone(file, tmp_path):
    for name, content in {"a.MP3": file[1], "b.wav": b"RIFF", "cover.jpg": b""}.items():
        (tmp_path / name).write_bytes(content)
    command = [*INFERRY, "run", WHISPER, "--input", tmp_path, "--language", "en"]
    good, bad = map(json.loads, subprocess.check_output(command).splitlines())
    assert likeness(good["output"], SENTENCE) > 0.5
    assert good["segments"][0]["start"] == 0
    assert "b.wav is damaged" in bad["error"]
