"""Whisper against transformers, on speech from espeak-ng, and recordings as people have them."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest
import tiny
import torch
import transformers
from sounds import SENTENCE, WHISPER, encoded, likeness, speech

import inferry
from inferry.engine.hub import find_checkpoint
from inferry.engine.loading import Recorded, Settings, load
from inferry.engine.loop import EngineRequest
from inferry.engine.recording import record
from inferry.tasks.requests import Logits
from inferry.tasks.speech.decoding import source_of
from inferry.tasks.speech.spectrogram import encoder_rows, log_mel
from inferry.tasks.speech.transcript import Segment

STORY = " ".join(tiny.PROSE.split()[:122])


@pytest.fixture(scope="module")
def transcriber():
    with inferry.Transcriber(WHISPER, precision="int8") as transcriber:
        yield transcriber


@pytest.mark.parametrize("bins", [80, 128])
def test_the_spectrogram_is_that_of_transformers(bins):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bins)
    [expected] = extractor(speech(), sampling_rate=16_000).input_features
    np.testing.assert_allclose(log_mel(speech(), bins), expected.T, atol=1e-3)


def test_tokens_and_their_chances_are_those_of_transformers(exact):
    folder, sound = find_checkpoint(WHISPER).path, speech(" ".join(STORY.split()[:40]))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    features = torch.tensor(log_mel(sound, 80).T[None])
    expected = model.generate(
        features, return_timestamps=True, language="en", force_unique_generate_call=True
    )[0].tolist()
    with inferry.Transcriber(folder, **exact) as transcriber:
        transcript = transcriber.transcribe(sound)
    first = [x for each in transcript.segments if not each.seek for x in each.tokens]
    assert (transcript.language, len(first) > 30) == ("en", True)
    assert first == expected[3 : 3 + len(first)]
    with torch.no_grad():
        logits = model(features, decoder_input_ids=torch.tensor([expected[:1]])).logits
    no_speech = logits[0, 0].softmax(0)[50362].item()
    assert transcript.segments[0].no_speech_prob == pytest.approx(no_speech, rel=1e-3)


def test_other_sizes_give_transformers_logits_on_random_weights(exact, tmp_path):
    sizes = {"d_model": 72, "num_mel_bins": 128, "encoder_layers": 1, "decoder_layers": 2}
    sizes |= {"encoder_attention_heads": 3, "encoder_ffn_dim": 50, "decoder_ffn_dim": 90}
    model = tiny.model("whisper", "ForSpeechSeq2Seq", pad_token_id=0, **sizes)
    model.save_pretrained(tmp_path)
    ids, rows = [3, 7, 11], encoder_rows(speech(), 128)
    sequence = Logits(ids, source_of(rows), tiny.VOCABULARY)
    sequence.source_inputs = rows
    model_on_engine = Recorded(tmp_path, record(find_checkpoint(tmp_path)))
    with closing(load(model_on_engine, Settings(**exact)).engine) as engine:
        engine.submit(EngineRequest(), [[sequence]])
        actual = sequence.outcome.result()
    features = torch.tensor(log_mel(speech(), 128).T[None])
    expected = model(features, decoder_input_ids=torch.tensor([ids])).logits[0].detach()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_four_bits_hear_nearly_as_well(transcriber):
    with inferry.Transcriber(WHISPER, precision="int4") as small:
        assert (
            likeness(small.transcribe(speech()).text, transcriber.transcribe(speech()).text) > 0.65
        )


def test_a_long_recording_is_heard_whole_and_in_order(transcriber):
    sound = np.concatenate([speech(STORY), np.zeros(70 * 16_000, np.float32), speech()])
    transcript = transcriber.transcribe(sound)
    assert likeness(transcript.text, f"{STORY} {SENTENCE}") > 0.6
    assert transcript.duration == len(sound) / 16_000
    times = [time for each in transcript.segments for time in (each.start, each.end)]
    assert all(a <= b <= transcript.duration for a, b in pairwise(times))
    assert times[-1] > transcript.duration - 3


@pytest.mark.parametrize(("seconds", "hiss"), [(12, 0), (28, 0), (50, 0.003)])
def test_speech_after_a_pause_is_heard_at_its_time(transcriber, seconds, hiss):
    sound = np.concatenate([np.zeros(seconds * 16_000, np.float32), speech()])
    transcript = transcriber.transcribe(
        sound + np.random.default_rng(0).normal(0, hiss, len(sound))
    )
    assert likeness(transcript.text, SENTENCE) > 0.6
    assert transcript.segments[0].start == pytest.approx(seconds, abs=1)


def test_an_answer_is_the_same_in_any_company(transcriber):
    clips = [speech(each) for each in STORY.split(". ")[:4]]
    with inferry.Transcriber(WHISPER, precision="int8") as other, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(other.transcribe, clips)) == list(map(transcriber.transcribe, clips))
    assert list(transcriber.stream(clips[0])) == transcriber.transcribe(clips[0]).segments


def test_the_language_is_detected_or_given(transcriber):
    spanish = speech("Buenos días. Hoy es un día muy bonito, y vamos a comer en la ciudad.", "es")
    heard = transcriber.transcribe(spanish)
    assert (heard.language, "día" in heard.text) == ("es", True)
    assert "day" in transcriber.transcribe(spanish, task="translate", language="ES-mx").text
    with pytest.raises(inferry.InvalidRequestError, match=r"one of af, .* not 'Elvish'"):
        transcriber.transcribe(spanish, language="Elvish")


def test_a_prompt_guides_the_spelling(transcriber):
    sound = speech("The ferry left the harbour a little after six.")
    assert "ferry" in transcriber.transcribe(sound, prompt="A ferry is a boat. " * 200).text.lower()


def test_silence_and_hiss_have_no_words(transcriber):
    noise = np.random.default_rng(0).normal(0, 0.01, 160_000)
    for sound in (np.zeros(0), np.zeros(16_000), noise):
        assert transcriber.transcribe(sound) == inferry.Transcript(None, len(sound) / 16_000)


def test_memory_does_not_grow_with_length(transcriber):
    hour = encoded(np.zeros(1800 * 16_000, np.float32), "flac", "flac")
    tracemalloc.start()
    try:
        assert transcriber.transcribe(hour).duration == 1800
        assert tracemalloc.get_traced_memory()[1] < 20e6  # of the 115 MB that its floats take
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "form",
    [
        ("wav", "pcm_s24le", 44_100, "stereo"),
        ("wav", "pcm_mulaw", 8_000, "mono"),
        ("aiff", "pcm_s16be", 22_050, "mono"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("flac", "flac", 96_000, "5.1"),
        ("ogg", "libopus", 48_000, "mono"),
        ("ipod", "aac", 48_000, "stereo"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
    ids=str,
)
def test_a_file_is_heard_whatever_its_form(form, transcriber, tmp_path):
    (file := tmp_path / "a recording").write_bytes(encoded(speech(), *form))
    transcript = transcriber.transcribe(file, language="en")
    assert likeness(transcript.text, SENTENCE) > 0.5
    assert transcript.duration == pytest.approx(len(speech()) / 16_000, abs=0.1)


def test_a_playlist_opens_no_other_file(transcriber, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(speech()))
    with pytest.raises(inferry.InvalidRequestError, match="isn't WAV"):
        transcriber.transcribe(b"ffconcat version 1.0\nfile other.wav\n")


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "isn't WAV"),
        (b"<html>" * 99, "isn't WAV"),
        ("none.mp3", "No such file"),
        (np.zeros((2, 9)), "flat array of floats"),
        (np.zeros(9, np.int16), "flat array of floats"),
        (np.broadcast_to(0.0, 16_000 * 86_401), "longer than the limit"),
    ],
    ids=range(6),
)
def test_a_bad_recording_is_told_its_cause(given, cause, transcriber):
    with pytest.raises(inferry.InvalidRequestError, match=cause):
        transcriber.transcribe(given)


def test_a_cache_too_small_for_a_window_is_refused():
    with pytest.raises(inferry.LoadError, match="needs a cache of 1952 tokens"):
        inferry.Transcriber(WHISPER, cache_tokens=1024)


def test_subtitles_keep_words_from_being_markup():
    segment = Segment(3599.9996, 3725.5, " a --> <b>\n\n& c", [], 0, 0, 0, 0, 0)
    transcript = inferry.Transcript("en", 4000, [segment])
    assert transcript.srt() == "1\n01:00:00,000 --> 01:02:05,500\na -> <b> & c\n\n"
    assert (
        transcript.vtt()
        == "WEBVTT\n\n01:00:00.000 --> 01:02:05.500\na --&gt; &lt;b&gt; &amp; c\n\n"
    )
