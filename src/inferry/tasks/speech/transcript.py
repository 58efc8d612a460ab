"""What was said and when, and its forms as subtitles."""

import html
from dataclasses import dataclass, field
from typing import NamedTuple


class Segment(NamedTuple):
    """Times are in seconds. The last five are of the whole window that it was heard in."""

    start: float
    end: float
    text: str  # usually with a space before it
    tokens: list[int]
    seek: int  # where the window starts, in hundredths of a second
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass
class Transcript:
    language: str | None = None  # a code such as "en". None if there was only silence to tell by
    duration: float = 0.0
    segments: list[Segment] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(each.text for each in self.segments).strip()

    def srt(self) -> str:
        cues = (_cue(each, ",", each.text.replace("-->", "->")) for each in self.segments)
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))

    def vtt(self) -> str:
        cues = (_cue(each, ".", html.escape(each.text, quote=False)) for each in self.segments)
        return "".join(["WEBVTT\n\n", *cues])


def _cue(segment: Segment, point: str, text: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}\n{' '.join(text.split())}\n\n"
