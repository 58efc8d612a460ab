"""A server with one tiny model of each kind, and one that fails to load."""

import pictures
import sounds
import tiny
import zoo
from support import serving

MARKUP = "<img src=x onerror=document.title=1><b>it's $(exit) `bold`</b>"


def serving_every_kind(root, llama):
    head = "ForSequenceClassification"
    models = {
        "embed": tiny.model("bert", ""),
        "rerank": tiny.model("bert", head, num_labels=1),
        "classify": tiny.model("distilbert", head, id2label={0: MARKUP, 1: "plain"}),
        "nli": tiny.model("bert", head, id2label={0: "contradiction", 1: "entailment"}),
        "tag": tiny.model("bert", "ForTokenClassification"),
    }
    folders = [tiny.save(model, root / name) for name, model in models.items()]
    (root / "embed" / "sentence_bert_config.json").write_text('{"max_seq_length": 32}')
    pictures.save(root / "see")
    folders.append(root / "see")
    (root / "same.py").write_text("def same(items):\n    return items")
    for version in (1, 2):
        config = "version_policy { all {} }"
        zoo.onnx_model(root / "models", "double", zoo.times(2), config, version)
    total = "(float[1, 3, 640, 640] x) => (float[1, 1, 1, 1] y) { y = ReduceSum(x) }"
    zoo.onnx_model(root / "models", "large", total)
    zoo.onnx_model(
        root / "models", "session", zoo.times(2), "max_batch_size: 2 sequence_batching {}"
    )
    zoo.python(root / "models", "count", "count", zoo.COUNT)
    zoo.folder(root / "models", "broken", f'max_batch_size: "{MARKUP}"')
    flags = ["--model-repository", root / "models", "--exit-on-error=false", "--precision", "fp32"]
    return serving(llama, sounds.WHISPER, *folders, f"<i>f?={root}/same.py:same", *flags)
