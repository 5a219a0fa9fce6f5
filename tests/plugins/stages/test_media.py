import io
import wave
from fractions import Fraction

import numpy as np
import pytest
import webdataset
from scipy.signal import resample_poly

import feedline as fl
from feedline.testing import check_stage
from tests.support import assert_same, put, whole
from tests.support.media import SOUNDS, VIDEOS, chirp, numbers_of, sound_file, video_file


def holding(field, *files):
    return fl.source([{field: file, "id": number} for number, file in enumerate(files)])


def test_a_wav_file_gives_what_pythons_own_reader_does():
    file = sound_file(chirp(0.5, 8000, 2), 8000)
    with wave.open(io.BytesIO(file)) as reader:
        expected = np.frombuffer(reader.readframes(10**6), "<i2").reshape(-1, 2).T / 32768
    sample = holding("audio", file).apply("decode_audio", rate=8000)[0]
    assert_same(sample["audio"], expected.astype(np.float32))


@pytest.mark.parametrize(("rate", "new_rate"), [(44100, 16000), (8000, 22050)])
def test_resampling_agrees_with_scipy(rate, new_rate):
    sound = chirp(1, rate, 2)
    data = holding("audio", sound_file(sound, rate, "flac"))
    found = data.apply("decode_audio", rate=new_rate)[0]["audio"]
    expected = resample_poly(sound, new_rate, rate, axis=1)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found[:, 99:-99], expected[:, 99:-99], atol=2e-3)


def test_channels_are_averaged_or_repeated():
    mono, many = (holding("audio", sound_file(chirp(0.1, 8000, n), 8000)) for n in (1, 6))
    mean = many.apply("decode_audio", rate=8000, channels=1)[0]["audio"]
    np.testing.assert_allclose(mean[0], chirp(0.1, 8000, 6).mean(axis=0), atol=1e-4)
    both = mono.apply("decode_audio", rate=8000, channels=2)[0]["audio"]
    np.testing.assert_allclose(both, chirp(0.1, 8000).repeat(2, axis=0), atol=1e-4)
    with pytest.raises(fl.SampleError, match="6 channels"):
        many.apply("decode_audio", rate=8000, channels=2)[0]


@pytest.mark.parametrize("rate", [48000, 16000, 22050])
@pytest.mark.parametrize("extension", [*SOUNDS][:5])
def test_a_window_is_a_part_of_the_whole_and_is_all_that_is_decoded(extension, rate, monkeypatch):
    data = holding("audio", sound_file(chirp(6, 48000), 48000, extension))
    full = data.apply("decode_audio", rate=rate)[0]["audio"][0]
    monkeypatch.delattr("feedline.plugins.stages.media.audio.DecodeAudio._whole")
    windows = data.apply("decode_audio", rate=rate, seconds=0.25).read(range(12))["audio"][:, 0]
    spectrum, starts = np.fft.rfft(full), set()
    for window in windows:
        match = np.fft.irfft(spectrum * np.fft.rfft(window, len(full)).conj(), len(full))
        near = int(match.argmax()) + np.arange(-400, 400)
        near = near[(near >= 0) & (near <= len(full) - len(window))]
        errors = [np.abs(full[at : at + len(window)] - window).max() for at in near]
        assert min(errors) < (1e-6 if extension in ("wav", "flac") else 5e-3)
        starts.add(near[np.argmin(errors)] // rate)
    assert len(starts) > 3


def test_windows_lie_where_they_are_asked_for_and_short_files_are_whole():
    data = holding("audio", *(sound_file(chirp(seconds, 8000), 8000) for seconds in (3, 0.5)))
    long, short = (sample["audio"] for sample in data.apply("decode_audio", rate=8000))
    for at, start in (("start", 0), ("center", 8000)):
        batch = whole(data.apply("decode_audio", rate=8000, seconds=1, at=at))
        assert_same(batch["audio"][0], long[:, start : start + 8000])
        assert_same(batch["audio"][1], short)


@pytest.mark.parametrize("fps", [25, Fraction(30000, 1001)])
@pytest.mark.parametrize("extension", VIDEOS)
def test_clips_are_runs_of_the_whole_from_every_start(extension, fps):
    data = holding("video", video_file(40, extension, fps))
    full = data.apply("decode_video")[0]["video"]
    assert (full.shape, full.dtype, numbers_of(full)) == ((40, 3, 32, 64), np.uint8, [*range(40)])
    assert np.abs(full[:, :, -4].astype(int) - np.c_[[255, 0, 0]]).max() < 20
    clips = data.apply("decode_video", frames=30).read(range(80))["video"]
    starts = [numbers_of(clip)[0] for clip in clips]
    assert set(starts) == set(range(11))
    assert_same(clips, np.array([full[start : start + 30] for start in starts]))


def test_frames_follow_time_at_other_rates_and_short_videos_are_filled():
    data = holding("video", video_file(50), video_file(100, fps=50), video_file(7))
    batch = whole(data.apply("decode_video", frames=4, fps=5, at="start"))
    assert [*map(numbers_of, batch["video"])] == [[0, 5, 10, 15], [0, 10, 20, 30], [0, 5, 5, 5]]
    assert numbers_of(data.apply("decode_video", fps=50)[2]["video"]) == sorted([*range(7)] * 2)
    middle = data.apply("decode_video", frames=2, at="center", size=16)[0]["video"]
    assert (middle.shape, numbers_of(middle)) == ((2, 3, 16, 32), [24, 25])


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, -90, 180])
def test_a_video_from_a_phone_comes_upright(degrees, is_mirrored):
    if not hasattr(pytest.importorskip("av").VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a turn")
    data = holding("video", video_file(3), video_file(3, degrees=degrees, is_mirrored=is_mirrored))
    plain, turned = (sample["video"] for sample in data.apply("decode_video"))
    assert_same(turned, np.rot90(plain, degrees // 90, (2, 3))[..., :: -1 if is_mirrored else 1])
    assert data.apply("decode_video", size=(8, 20))[1]["video"].shape == (3, 3, 8, 20)


def test_mixed_extensions_in_tars_become_one_field_and_survive_shards(tmp_path):
    files = {each: sound_file(chirp(0.2, 48000), 48000, each) for each in ("wav", "flac", "mp3")}
    with webdataset.TarWriter(str(tmp_path / "a.tar"), encoder=False) as tar:
        for extension, file in files.items():
            tar.write({"__key__": extension, extension: file, "txt": extension.encode()})
    tars = fl.open(tmp_path / "a.tar")
    assert tars[1]["flac"] == files["flac"]
    for data in (tars, tars.write(tmp_path / "set")):
        batch = whole(data.apply("decode_audio", rate=48000))
        assert batch.keys() == {"audio", "txt"}
        np.testing.assert_allclose(batch["audio"], [chirp(0.2, 48000)] * 3, atol=0.15)


def test_the_dicts_of_datasets_are_read(tmp_path):
    path = str(put(tmp_path / "a.wav", file := sound_file(chirp(0.1, 8000), 8000)))
    values = file, {"bytes": file, "path": "a.wav"}, {"bytes": None, "path": path}, path
    decoded = holding("speech", *values).apply("decode_audio", rate=8000, field="speech")
    assert_same(decoded.read([1, 2])["speech"], decoded.read([0, 0])["speech"])
    with pytest.raises(fl.SampleError, match="give it files="):
        decoded[3]


def test_listed_fields_share_a_window_and_a_video_keeps_its_frames():
    file = sound_file(chirp(3, 8000), 8000)
    data = fl.source([{"clean": file, "noisy": file, "mp4": file}] * 9)
    batch = whole(data.apply("decode_audio", rate=8000, seconds=1, field=["clean", "noisy", "mp4"]))
    assert_same([batch["clean"], batch["noisy"]], [batch["audio"]] * 2)
    assert (len(np.unique(batch["audio"], axis=0)), batch["mp4"]) == (9, [file] * 9)


def test_windows_reach_all_of_a_file_whose_header_says_too_little():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (1, 48000)).astype("f4")
    estimated = sound_file(np.hstack([noise, np.zeros((1, 9 * 48000), "f4")]), 48000, "aac")
    chained = b"".join(sound_file(each, 48000, "opus") for each in (np.tile(noise, 9) * 0, noise))
    for file in (estimated, chained):
        windows = holding("audio", file).apply("decode_audio", rate=8000, seconds=0.1)
        is_loud = np.abs(windows.read(range(60))["audio"]).max(axis=(1, 2)) > 0.01
        assert 0 < is_loud.mean() < 0.25


def test_padding_after_an_mp3_file_is_no_damage():
    file = sound_file(chirp(1, 48000), 48000, "mp3")
    plain, padded = holding("audio", file, file + bytes(900)).apply("decode_audio", rate=48000)
    assert_same(padded["audio"][:, :48000], plain["audio"][:, :48000])


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_frames_come_once_however_they_are_timed(extension):
    late = holding("video", video_file(40, extension, times=range(50, 90)))
    assert numbers_of(late.apply("decode_video", frames=2, at="center")[0]["video"]) == [19, 20]
    uneven = holding("video", video_file(40, extension, times=[*range(20), *range(20, 100, 4)]))
    assert numbers_of(uneven.apply("decode_video")[0]["video"]) == [*range(40)]
    for clip in uneven.apply("decode_video", frames=9).read(range(30))["video"]:
        assert np.diff(numbers_of(clip)).tolist() == [1] * 8


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("kind", ["audio", "video"])
def test_bad_media_is_named_and_can_be_skipped(kind, is_whole, tmp_path):
    sound, video = sound_file(chirp(1, 8000), 8000), video_file(9)
    good, other = (sound, video) if kind == "audio" else (video, sound)
    (tmp_path / "secret.ts").write_bytes(video_file(9, "ts"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/secret.ts\n#EXT-X-ENDLIST"
    bad = [b"", b"not media", good[:30], other, None, playlist.encode()]
    arguments = {"rate": 8000} if kind == "audio" else {}
    arguments |= {} if is_whole else {"seconds": 0.5} if kind == "audio" else {"frames": 2}
    data = holding(kind, good, *bad, good).apply(f"decode_{kind}", **arguments)
    for number in range(1, 7):
        with pytest.raises(fl.SampleError, match=f"sample {number} of"):
            data[number]
    with pytest.warns(fl.FeedlineWarning, match="Skipped"):
        (batch,) = data.loader(8, on_error="skip")
    assert batch["__valid__"].tolist() == [True, *[False] * 6, True]


def test_a_file_that_is_shorter_than_its_header_says_still_gives_windows():
    data = holding("audio", sound_file(chirp(4, 8000), 8000)[:20_000])
    batch = data.apply("decode_audio", rate=8000, seconds=1).read(range(9))
    assert batch["audio"].shape == (9, 1, 8000)


def test_the_kit_passes_both():
    sounds = holding("audio", *[sound_file(chirp(1, 8000), 8000)] * 9)
    check_stage("decode_audio", sounds, rate=4000, seconds=0.1)
    check_stage("decode_video", holding("video", *[video_file(9)] * 9), frames=2)


def test_a_clip_gets_one_crop_and_one_policy_for_all_its_frames():
    picture = np.random.default_rng(0).integers(0, 256, (40, 3, 20, 24), np.uint8)
    frames = [picture, picture // 2, picture[..., ::-1]]

    def augmented(images):
        data = fl.source([{"image": each} for each in images], seed_globals=False)
        data = data.apply("random_resized_crop", size=16).apply("flip").apply("rand_augment")
        data = data.apply("color_jitter", contrast=0.4, p=0.8).apply("blur", p=0.5)
        return whole(data.apply("grayscale", p=0.3))["image"]

    assert_same(augmented(np.stack(frames, 1)), np.stack([*map(augmented, frames)], 1))


def test_normalize_knows_the_channels_of_decoded_frames():
    clips = holding("video", video_file(9)).apply("decode_video", frames=3)
    assert len(clips.apply("normalize", field="video").meta["normalize"]["mean"]) == 3
