"""`inferry.compat.eet`, stepped as EET's users step it, against transformers."""

import subprocess
import sys

import pytest
import tiny
import torch
import transformers

import inferry
from inferry.compat.eet import EETBartModel, EETBertModel, EETGPT2Model, EETT5Model

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def ids(batch, width, seed=0, vocabulary=tiny.VOCABULARY):
    return torch.randint(
        4, vocabulary, (batch, width), generator=torch.Generator().manual_seed(seed)
    )


def saved(kind, folder):
    model = tiny.model(kind, "")
    model.save_pretrained(folder)
    return model


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("kind", "eet"), [("bart", EETBartModel), ("t5", EETT5Model)])
def test_an_encoder_decoder_steps_and_follows_beams(kind, eet, tmp_path):
    model = saved(kind, tmp_path)
    stepped = eet.from_pretrained(tmp_path, 4, full_seq_len=70, data_type=torch.float32)
    for seed in range(2):  # a first pass starts afresh
        source, fed, lengths = ids(3, 70, seed), ids(3, 30, seed + 9), torch.tensor([70, 1, 33])
        mask = (torch.arange(70) < lengths[:, None]).long()
        how = {"attention_mask": mask} if seed else {"encoder_seq_length": lengths.int()}
        states = stepped(input_ids=source, decoder_input_ids=fed, first_pass=True, **how)
        assert_close(states, model(source, mask, decoder_input_ids=fed).last_hidden_state)
        for step, order in enumerate([None, [2, 2, 0], None, [1, 0, 0], [0, 1, 2], None]):
            new, past = ids(3, 1 + step % 2, step), fed.shape[1]
            if order:
                source, mask, fed = source[order], mask[order], fed[order]
            fed = torch.cat([fed, new], 1)
            states = stepped(
                input_ids=new,
                decoder_input_ids=new,
                first_pass=False,
                reorder_state=order and torch.tensor(order),
                self_past_key_values_length=past,
                **how,
            )
            assert_close(states, model(source, mask, decoder_input_ids=fed)[0][:, past:])


def test_bart_reads_its_source_again_by_default(tmp_path):
    model = saved("bart", tmp_path)
    stepped = EETBartModel.from_pretrained(tmp_path, 2, 40)
    assert_close(stepped(ids(2, 9)), model(ids(2, 9)).last_hidden_state)
    with pytest.warns(UserWarning, match="start token again"):
        stepped(ids(2, 1), first_pass=False)


def test_gpt2_steps_from_prompts_padded_on_the_left(tmp_path):
    model = saved("gpt2", tmp_path)
    stepped = EETGPT2Model.from_pretrained(tmp_path, max_batch=2, full_seq_len=50)
    tokens, mask = ids(2, 43), torch.ones(2, 43, dtype=torch.long)
    mask[1, :11] = 0
    positions = (mask.cumsum(1) - 1).clamp(0)
    expected = model(tokens, attention_mask=mask, position_ids=positions)[0] * mask[..., None]
    states = [stepped(tokens[:, :40], attention_mask=mask[:, :40], position_ids=positions[:, :40])]
    states += [
        stepped(tokens[:, [i]], first_pass=False, position_ids=positions[:, [i]])
        for i in (40, 41, 42)
    ]
    assert_close(torch.cat(states, 1), expected)


def test_bert_gives_states_and_a_pooled_output(tmp_path):
    model = saved("bert", tmp_path)
    tokens, types = ids(9, 200), ids(9, 200, 1) % 2
    mask = (torch.arange(200) < torch.arange(200, 110, -10)[:, None]).long()
    expected = model(tokens, mask, types)
    eet = EETBertModel.from_pretrained(tmp_path, 9, torch.float32)
    states, pooled = eet(tokens, token_type_ids=types, attention_mask=mask)
    assert_close(states, expected.last_hidden_state * mask[..., None])
    assert_close(pooled, expected.pooler_output)
    with pytest.raises(inferry.InvalidRequestError, match=r"Row 1 .* padding on the right"):
        eet(tokens, attention_mask=mask.flip(1))
    with pytest.raises(inferry.InvalidRequestError, match="position_ids must count"):
        eet(tokens, position_ids=torch.arange(1, 201))


def test_a_refused_step_loses_nothing(tmp_path):
    model = saved("bart", tmp_path)
    eet = EETBartModel.from_pretrained(tmp_path, 2, full_seq_len=8)
    step = {"decoder_input_ids": ids(2, 1), "first_pass": False}
    with pytest.raises(inferry.InvalidRequestError, match="first_pass=True"):
        eet(**step)
    eet(ids(2, 8), decoder_input_ids=ids(2, 7))
    for arguments, message in [
        ({"input_ids": ids(3, 4)}, "batch of 3.*max_batch = 2"),
        ({"input_ids": ids(2, 9)}, "9 tokens.*full_seq_len = 8"),
        ({"input_ids": ids(2, 4) + 400}, "from 0 to 330"),
        ({"input_ids": [[5]]}, "must be a tensor"),
        ({"input_ids": ids(2, 4), "encoder_seq_length": torch.tensor([4, 5])}, "from 1 to 4"),
        ({"input_ids": ids(1, 3), "attention_mask": torch.tensor([[1, 0, 1]])}, "one run"),
        ({**step, "decoder_input_ids": ids(2, 2)}, "9 tokens.*full_seq_len = 8"),
        ({**step, "decoder_input_ids": ids(1, 1)}, "first pass had 2"),
        ({**step, "self_past_key_values_length": 3}, "7 tokens have been fed"),
        ({**step, "reorder_state": torch.tensor([0, 2])}, "reorder_state"),
    ]:
        with pytest.raises(inferry.InvalidRequestError, match=message):
            eet(**arguments)
    fed = torch.cat([ids(2, 7), ids(2, 1)], 1)
    assert_close(eet(**step), model(ids(2, 8), decoder_input_ids=fed)[0][:, 7:])

    with pytest.raises(inferry.InvalidRequestError, match="from 1 to 256"):
        EETBartModel.from_pretrained(tmp_path, 2, full_seq_len=257)
    with pytest.raises(inferry.LoadError, match="runs t5, not 'bart'"):
        EETT5Model.from_pretrained(tmp_path, 2)


def test_real_weights_in_half_precision():
    name = "facebook/bart-base"
    eet = EETBartModel.from_pretrained(
        name, 2, full_seq_len=128, data_type=torch.float16, device="cpu"
    )
    assert "bf16 on cpu" in repr(eet)
    prose = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(tiny.PROSE).input_ids)
    tokens = torch.stack([prose[:128], ids(1, 128, vocabulary=9000)[0]])
    states = [eet(tokens[:, :96], decoder_input_ids=tokens[:, :96])]
    states += [eet(decoder_input_ids=tokens[:, [i]], first_pass=False) for i in range(96, 128)]
    assert states[0].dtype == torch.float16
    expected = transformers.BartModel.from_pretrained(name)(
        tokens[:, :96], decoder_input_ids=tokens
    )
    cosines = torch.cosine_similarity(torch.cat(states, 1).float(), expected[0], dim=-1)
    print(f"{name} stepped in bf16: least cosine {cosines.min():.5f}")
    assert cosines.min() >= 0.9997


def test_without_torch_the_extra_is_named():
    code = "import sys; sys.modules['torch'] = None; import inferry.compat.eet"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.endswith("pip install 'inferry[torch]'\n")
