"""Speaks a text into a WAV file, in any Piper voice. Needs tilefold[examples] and the program espeak-ng."""

import tilefold.onnx
from voices import Voice, make_parser, write_wav

parser = make_parser(__doc__)
args = parser.parse_args()
try:
    voice = Voice(args.voice)
    waveform = tilefold.onnx.session(voice.path).run(None, voice.inputs(args.text))[0].ravel()
    write_wav(args.output, waveform, voice.rate)
except (OSError, ValueError) as error:
    parser.exit(2, f"{parser.prog}: {error}\n")
print(f"Wrote {len(waveform) / voice.rate:.1f} s of speech to {args.output}.")
