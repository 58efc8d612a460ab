import asyncio
import gc
import multiprocessing
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from support import reading, wait_until

import inferry
from inferry.engine.executors.native import NativeExecutor

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}


def test_one_prompt_gives_one_completion_and_a_list_gives_a_list(generator):
    ids = tiny.tokenizer()("The ferry").input_ids
    one = generator.generate("The ferry", **SHORT)
    assert (len(one.token_ids), one.finish_reason, one.prompt_tokens) == (6, "length", len(ids))
    assert generator.generate(ids, **SHORT) == generator.generate(np.array(ids), **SHORT) == one
    other = generator.generate("Bread", **SHORT)
    assert generator.generate([ids, "Bread"], n=2, **SHORT) == [one, one, other, other]
    assert generator.generate([]) == []


@pytest.mark.parametrize("seed", range(8))
def test_every_way_of_asking_gives_the_same_text(generator, seed):
    options = {"max_tokens": 60, "seed": seed, "stop": ["e ", "zz"]}
    whole = generator.chat(HELLO, **options)

    async def asynchronously():
        pieces = [piece async for piece in generator.astream(HELLO, **options)]
        prompt = "<user>Hello<end><assistant>"
        answers = await asyncio.gather(
            generator.achat(HELLO, **options), generator.agenerate(prompt, **options)
        )
        return ["".join(pieces), *(each.text for each in answers)]

    assert asyncio.run(asynchronously()) == [whole.text] * 3
    assert "".join(generator.stream(HELLO, **options)) == whole.text
    decoded = tiny.tokenizer().decode(whole.token_ids, skip_special_tokens=True)
    assert whole.text == decoded.split("e ")[0].split("zz")[0]


def test_endings(generator):
    ended = generator.generate("Hi", logit_bias={0: 100})
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [0], "stop")
    to_the_end = generator.generate([1] * 250, logit_bias={0: 100}, ignore_eos=True)
    assert (to_the_end.token_ids, to_the_end.finish_reason) == ([0] * 6, "length")
    by_name = generator.generate("Hi", logit_bias={0: 100}, ignore_eos=True, stop="<end>")
    assert vars(by_name) == vars(ended) | {"stop_string": "<end>"}
    assert generator.generate("Hi", max_tokens=0).token_ids == []
    [letter] = tiny.tokenizer()("x").input_ids
    stopped = generator.generate("Hi", logit_bias={letter: 100}, stop="xxx")
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("", [letter] * 3, "stop")
    assert generator.generate("Hi", logit_bias={letter: 100}, stop="xxx", max_tokens=2).text == "xx"


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        (["a", []], {}, r"prompts\[1\] is empty"),
        ([1, 331], {}, "holds 331, but token ids run from 0 to 330"),
        ([1, 2.0], {}, "holds 2.0"),
        ([[True]], {}, "holds True"),
        (None, {}, "Expected a prompt"),
        (["a", None], {}, r"prompts\[1\] must be text"),
        ("\ud800", {}, "not valid Unicode"),
        ([1] * 256, {}, "256 tokens, but .* is 256"),
        (
            [1] * 200,
            {"max_tokens": 57},
            "200 tokens and max_tokens is 57, but .* is 256",
        ),
        pytest.param("a" * 2**21, {}, "2097152 characters", id="huge"),
        ("a", {"temprature": 1}, "Did you mean temperature"),
        ("a", {"temperature": float("nan")}, "temperature must be"),
        ("a", {"max_tokens": 1.5}, "max_tokens must be an integer"),
        ("a", {"n": 0}, "n must be"),
        ("a", {"stop": [""]}, r"stop\[0\] must be text of 1 to 256 characters"),
        ("a", {"logit_bias": {999: 1}}, "logit_bias holds 999"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(generator, prompts, options, message):
    with pytest.raises(inferry.InvalidRequestError, match=message):
        generator.generate(prompts, **options)


def test_a_model_without_a_tokenizer_takes_ids_only(tmp_path):
    tiny.model().save_pretrained(tmp_path)
    bare = inferry.Generator(tmp_path)
    answer = bare.generate([1], **SHORT)
    assert answer.text.split() == list(map(str, answer.token_ids)) != []
    with pytest.raises(inferry.InvalidRequestError, match=r"no tokenizer\.json"):
        bare.generate("text")
    with pytest.raises(inferry.InvalidRequestError, match="no chat template"):
        bare.chat(HELLO)


def test_threads_share_a_generator_and_a_list_may_outgrow_the_queue(llama, generator):
    prompts = [tiny.token_ids(5, seed) for seed in range(40)]
    small = inferry.Generator(llama, precision="fp32", max_batch_size=2, max_queue=2)
    with ThreadPoolExecutor(8) as threads:
        separately = list(threads.map(lambda ids: generator.generate(ids, **SHORT), prompts))
    assert small.generate(prompts, **SHORT) == separately


def test_long_lists_from_several_threads_do_not_fill_the_queue(generator):
    def run(_):
        return len(generator.generate([[1]] * 600, **SHORT))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(4))) == [600] * 4


def test_leaving_frees_the_slot(endless):
    single = inferry.Generator(endless, max_batch_size=1, max_queue=0)
    stream = single.stream("Hi", ignore_eos=True)
    next(stream)
    with pytest.raises(inferry.QueueFullError):
        single.generate("Hi")
    del stream
    steps = reading(single, "steps_total")
    wait_until(lambda: not reading(single, "sequences_running"))
    assert reading(single, "steps_total") <= steps + 2

    for _ in range(20):  # each finds the slot that the one before has only just left
        next(single.stream("Hi", ignore_eos=True))

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(single.agenerate("Hi", ignore_eos=True), 0.1))
    wait_until(lambda: not reading(single, "cache_usage_ratio"))


def test_closing_fails_what_is_in_flight(endless):
    with inferry.Generator(endless) as closing:
        stream = closing.stream("Hi", ignore_eos=True)
        next(stream)
    with pytest.raises(inferry.InferryError, match="closed before it finished"):
        list(stream)
    with pytest.raises(inferry.InferryError, match="has been closed"):
        closing.generate("Hi")
    assert not hasattr(closing._model._loaded.executor, "_program")


def test_a_failed_step_fails_its_requests_and_leaves_no_false_prefix(llama, generator, monkeypatch):
    fresh, prompt = inferry.Generator(llama, precision="fp32"), tiny.token_ids(100, 77)
    with monkeypatch.context() as patch:
        patch.setattr(NativeExecutor, "run", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fresh.generate(prompt)
    assert fresh.generate(prompt, **SHORT) == generator.generate(prompt, **SHORT)


def test_an_idle_generator_has_no_thread_and_a_dropped_one_no_memory(llama):
    dropped = inferry.Generator(llama)
    dropped.generate("Hi", **SHORT)
    executor = weakref.ref(dropped._model._loaded.executor)
    wait_until(lambda: all(each.name != "inferry-engine" for each in threading.enumerate()))
    del dropped
    gc.collect()
    assert executor() is None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_generate_while_its_parent_is_busy(endless):
    shared = inferry.Generator(endless)
    expected = shared.generate("Hi", **SHORT)
    busy = shared.stream("Go", ignore_eos=True)
    next(busy)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(shared.generate("Hi", **SHORT) != expected)
    )
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_program_may_end_in_mid_stream(endless):
    code = f"import inferry; s = inferry.Generator({str(endless)!r}).stream('a', ignore_eos=True)"
    result = subprocess.run([sys.executable, "-c", code + "; next(s)"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
