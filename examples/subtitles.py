"""Writes a file of subtitles beside each recording.

python examples/subtitles.py interview.mp3 lecture.wav
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inferry


def main(recordings: list[Path]) -> None:
    transcriber = inferry.Transcriber("openai/whisper-tiny", precision="int8")

    def write_subtitles(recording: Path) -> str:
        try:
            transcript = transcriber.transcribe(recording)
        except inferry.InvalidRequestError as error:
            return f"{recording}: {error}"
        recording.with_suffix(".srt").write_text(transcript.srt(), "utf-8")
        return f"{recording}: {transcript.duration:.0f} s, in {transcript.language}"

    with ThreadPoolExecutor(16) as threads:
        for report in threads.map(write_subtitles, recordings):
            print(report)


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
