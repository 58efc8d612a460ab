"""docs/fields.md says what becomes of each field, and the requests' Structs must agree."""

import re

import pytest
from manual.pages import ROOT

from inferry.protocols import tei
from inferry.protocols.anthropic.request import MessageRequest
from inferry.protocols.ollama import requests as ollama
from inferry.protocols.openai import encoders
from inferry.protocols.openai.chat import ChatRequest
from inferry.protocols.openai.completions import CompletionRequest
from inferry.protocols.openai.responses.request import ResponseRequest

REQUESTS = {
    "Chat and completions": [ChatRequest, CompletionRequest],
    "Embeddings, rerank and classify": [encoders.EmbeddingRequest, encoders.RerankRequest],
    "Responses": [ResponseRequest],
    "Anthropic's messages": [MessageRequest],
    "Ollama": [ollama.OllamaChat, ollama.OllamaGenerate, ollama.OllamaEmbed],
    "Text Embeddings Inference": [tei.TeiEmbed, tei.TeiPredict, tei.TeiRerank],
}


@pytest.mark.parametrize("title", REQUESTS)
def test_the_table_is_true_and_whole(title):
    section = (ROOT / "docs/fields.md").read_text().split(f"## {title}\n")[1].split("##")[0]

    def listed(kind):
        rows = re.findall(rf"^\| {kind} .*", section, re.MULTILINE)
        return set(re.findall(r"`(\w+)`", "".join(rows)))

    requests = REQUESTS[title]
    supported = {name for each in requests for name in (*each.__struct_fields__, *each.aliases)}
    hints = {name for each in requests for name in each.hints} - supported
    assert (listed("Supported"), listed("A hint")) == (supported, hints)
    assert {name for each in requests for name in each.unsupported} - supported <= listed("Refused")
    assert not listed("Refused") & (supported | hints)
