"""Small models of images, and pictures to show them."""

import base64
import copy
import io

import numpy as np
import tiny
import torch
import transformers
from PIL import Image

_SIZES = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 7}
_SIZES |= {"id2label": dict(enumerate(["ferry", "bird", "cloud"]))}
_OWN = {"vit": {"image_size": 35, "intermediate_size": 100}, "dinov2": {"image_size": 56}}


def save(folder, kind="vit", head="ForImageClassification", **settings):
    """Returns what transformers makes of some pictures: their logits, or their class tokens."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES, **_OWN[kind], **settings)
    model = _randomized(getattr(transformers, f"AutoModel{head}").from_config(config))
    if kind == "vit":
        processor = transformers.ViTImageProcessorPil(size=35)
    else:  # not the size that it was trained on, nor square, nor a multiple of a patch
        crop = {"height": 30, "width": 43}
        processor = transformers.BitImageProcessorPil(size={"shortest_edge": 47}, crop_size=crop)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda images: reference(model, processor, images)


def save_towers(folder, kind):
    """Returns what transformers makes of some pictures and texts."""
    torch.manual_seed(0)
    words = tiny.word_pieces()
    sizes = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
    text = {**sizes, "num_attention_heads": 6, "max_position_embeddings": 40}
    text |= {"vocab_size": len(words), "bos_token_id": 2, "eos_token_id": words.sep_token_id}
    vision = {**sizes, "num_attention_heads": 3, "image_size": 35, "patch_size": 7}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = _randomized(transformers.AutoModel.from_config(config))
    model.logit_scale.data.fill_(2.5)
    if kind == "clip":
        processor = transformers.CLIPImageProcessorPil(size=35, crop_size=35)
    else:
        processor = transformers.SiglipImageProcessorPil(size={"height": 35, "width": 35})
    for part in (model, processor, words):
        part.save_pretrained(folder)

    def run(images, texts):
        ids = words(texts, padding="max_length", max_length=40, return_tensors="pt").input_ids
        with torch.no_grad():
            return model(input_ids=ids, **processor(images, return_tensors="pt"))

    return run


def save_seeing(folder, kind):
    """A language model. Returns what gives a chat's length, and the log-probabilities after it."""
    torch.manual_seed(0)
    text = {"hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
    vision = {**text, "num_attention_heads": 3, "patch_size": 4, "image_size": 24}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
    text |= {"vocab_size": 400, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    words = copy.deepcopy(tiny.tokenizer())
    if kind == "idefics3":
        cells = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
        words.add_tokens([*cells, "<global-img>"], special_tokens=True)
        sizes = {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}}
        images = transformers.Idefics3ImageProcessorPil(**sizes)
        processor = transformers.Idefics3Processor(images, words, 9, _template("<image>"))
        own = {"scale_factor": 2, "image_token_id": processor.image_token_id, "pad_token_id": 0}
        text["model_type"] = "llama"
    else:
        names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
        words = transformers.PreTrainedTokenizerFast(
            tokenizer_object=words.backend_tokenizer,
            eos_token="<end>",
            extra_special_tokens={f"{key}_token": name for key, name in names.items()},
        )
        images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        processor = transformers.Gemma3Processor(images, words, _template(names["boi"]), 9)
        own = {"mm_tokens_per_image": 9, "image_token_index": words.image_token_id}
        text |= {**tiny.GEMMA, "sliding_window": 6}
        vision["vision_use_head"] = False
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **own)
    model = _randomized(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return lambda chat, answer: continued(model, processor, chat, answer)


def _template(placeholder):
    """Like SmolVLM's first, it takes content only as a list of parts."""
    return (
        "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}"
        f"{{{{ '{placeholder}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}<end>{% endfor %}<assistant>"
    )


@torch.no_grad()
def continued(model, processor, chat, answer):
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    length, more = inputs["input_ids"].shape[1], torch.tensor([answer])
    for name, added in {"input_ids": more, "attention_mask": 1, "token_type_ids": 0}.items():
        if name in inputs:
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(more) + added], 1)
    return length, model(**inputs).logits[0, length - 1 : -1].float().log_softmax(1).numpy()


def _randomized(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith(("weight", "lambda1"))
            parameter.normal_(float(is_gain), 0.1)
    return model.eval()


def reference(model, processor, images):
    with torch.no_grad():
        output = model(**processor(images, return_tensors="pt"))
    return (output.logits if "logits" in output else output.last_hidden_state[:, 0]).numpy()


def picture(seed=0, size=(90, 61)):
    """Blurred patches of colour."""
    spots = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(spots).resize(size, Image.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def address(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
