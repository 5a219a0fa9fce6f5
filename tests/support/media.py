"""Sound and video files whose every instant can be told."""

import io
from pathlib import Path

import av
import numpy as np
from PIL import Image

from tests.support import put

SOUNDS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
}
VIDEOS = {
    "mp4": ("mp4", "libx264"),
    "mkv": ("matroska", "libx264"),
    "webm": ("webm", "libvpx-vp9"),
    "avi": ("avi", "mpeg4"),
    "ts": ("mpegts", "libx264"),
}


def chirp(seconds, rate, channels=1):
    """Its pitch rises, so no two windows are alike."""
    time = np.arange(round(seconds * rate)) / rate
    waves = [np.sin(2 * np.pi * (200 + 90 * n + 150 * time) * time) for n in range(channels)]
    return (0.5 * np.array(waves)).astype(np.float32)


def sound_file(sound, rate, extension="wav"):
    form, codec = SOUNDS[extension]
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(sound)]
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(sound.T.reshape(1, -1).copy(), "flt", layout)
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def numbered_frame(number, height=32, width=64):
    """Eight stripes spell its number in its upper half, and its lower half is red."""
    frame = np.zeros((height, width, 3), np.uint8)
    frame[: height // 2] = 255 * (number >> np.arange(8) & 1).repeat(width // 8)[:, None]
    frame[height // 2 :, :, 0] = 255
    return frame


def numbers_of(frames):
    """Of T×3×H×W."""
    height, width = frames.shape[2:]
    bits = frames[:, 1, height // 4, width // 16 :: width // 8] > 127
    return (bits << np.arange(8)).sum(axis=1).tolist()


def video_file(count, extension="mp4", fps=25, degrees=0, times=None, is_mirrored=False):
    form, codec = VIDEOS[extension]
    with av.open(file := io.BytesIO(), "w", form) as container:
        stream = container.add_stream(codec, fps)
        stream.height, stream.width, stream.gop_size = 32, 64, 12
        if degrees or is_mirrored:
            stream.set_display_rotation(degrees, hflip=is_mirrored)
        for number, time in enumerate(times or range(count)):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def for_the_guides(photos):
    """In the current folder."""
    rng = np.random.default_rng(0)
    clips, videos, scans = ["path,seconds,speaker,text"], ["path,action"], ["scan,patient"]
    for number in range(24):
        name, seconds = f"{number}.{[*SOUNDS][number % 5]}", 1 + number / 8
        put(Path("speech", name), sound_file(chirp(seconds, 48000), 48000, name.split(".")[1]))
        clips.append(f"{name},{seconds},s{number // 3},words of clip {number}")
    for number in range(8):
        name = f"{number}.{[*VIDEOS][number % 5]}"
        put(Path("videos", name), video_file(30 + number, name.split(".")[1], 24 + number))
        videos.append(f"{name},{['run', 'jump'][number % 2]}")
        Path("scans").mkdir(exist_ok=True)
        np.save(f"scans/s{number}", scan := rng.normal(size=(1, 20 + number, 24, 24)).astype("f4"))
        np.save(f"scans/s{number}_mask", (scan[0] > 2).astype("u1"))
        scans.append(f"s{number},p{number // 2}")
    captions = ["path,width,height,caption"]
    for path in sorted(photos.glob("*/*")):
        with Image.open(path) as picture:
            captions.append(f"{path},{picture.width},{picture.height},a {path.parent.name}")
    tables = {"speech/clips": clips, "videos/labels": videos, "scans/scans": scans}
    for name, rows in (tables | {"captions": captions}).items():
        put(Path(f"{name}.csv"), "\n".join(rows))
