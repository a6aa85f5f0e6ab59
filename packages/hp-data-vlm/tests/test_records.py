import base64
import functools
import http.server
import threading
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from hp_data import DataConfig, DataError, load_dataset
from hp_data_vlm import ChatTransform, Media, MediaDataset, collate
from hp_testkit import oracle, vision


def chat(question="<image>What?", answer="This.", **columns):
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        **columns,
    }


@pytest.fixture(autouse=True)
def png(tmp_path):
    vision.picture(40, 24).save(tmp_path / "a.png")
    return (tmp_path / "a.png").read_bytes()


def arguments(reader, sample):
    return reader.model_inputs(torch.from_numpy(sample.input_ids).long(), sample.media)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_samples_are_what_the_processor_gives(family, read, vlms, tmp_path):
    file, chats = vision.write_mixed_records(tmp_path, video=family in vision.WITH_VIDEO)
    reader, samples = read(file, family)
    for sample, (ids, weights, media) in zip(samples, vision.as_documents(vlms(family), chats), strict=True):
        assert (sample.input_ids.tolist(), sample.weights.tolist()) == (ids.tolist(), weights.tolist())
        found = arguments(reader, sample)
        for key in media.keys() - {"attention_mask"}:
            torch.testing.assert_close(
                found[key], torch.as_tensor(media[key]), check_dtype=False, rtol=0, atol=0
            )


def test_every_way_to_give_an_image_is_the_same_sample(read, png, tmp_path):
    uri, text = "data:image/png;base64," + base64.b64encode(png).decode(), {"type": "text", "text": "What?"}
    records = [
        chat(image="a.png"),
        chat("What?", images=[str(tmp_path / "a.png")]),
        chat(image=uri),
        chat([{"type": "image_url", "image_url": {"url": uri}}, text]),
        chat([{"type": "input_image", "image_url": (tmp_path / "a.png").as_uri()}, text]),
        chat([{"type": "image", "image": "a.png"}, text]),
        chat([{"type": "image", "text": None}, text], images=["a.png"]),
        {"instruction": "What?", "output": "This.", "images": ["a.png"]},
    ]
    reader, samples = read(records)
    pq.write_table(
        pa.Table.from_pylist([chat(image={"bytes": png, "path": "gone.png"})]), tmp_path / "a.parquet"
    )
    (tmp_path / "a.csv").write_text("question,answer,photo\nWhat?,This.,a.png\n")
    samples += read(tmp_path / "a.parquet")[1] + read(tmp_path / "a.csv", columns={"images": "photo"})[1]
    assert len(samples) == 10 and samples[0].media
    for sample in samples:
        torch.testing.assert_close(arguments(reader, sample), arguments(reader, samples[0]))


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (chat("<image><image>", image="a.png"), r"2 <image> tag\(s\), and 1 image"),
        (chat(images=["a.png", "a.png"]), r"1 <image> tag\(s\), and 2 image"),
        (chat(), r"1 <image> tag\(s\), and 0 image"),
        (chat(image="b.png"), "b.png: no such file"),
        (chat(image="records.jsonl"), "records.jsonl is no readable image"),
        (chat(image=7), "no path, URL or bytes"),
        (chat("<video>", video="a.png"), "a video, which this model cannot read"),
        (chat("Hi", [{"type": "image", "image": "a.png"}]), "an answer holds media"),
        ({"text": "Hi", "image": "a.png"}, "beside plain text"),
    ],
)
def test_a_bad_record_is_named_or_skipped(record, said, read):
    with pytest.raises(DataError, match=f"records.jsonl, line 2.*{said}"):
        read([chat(image="a.png"), record], "llava")
    assert len(read([chat(image="a.png"), record], "llava", on_error="skip")[1]) == 1


@pytest.mark.parametrize(
    ("family", "tag"), [("llava", "<image>"), ("qwen3_vl", "<|image_pad|>"), ("gemma3", "<image_soft_token>")]
)
def test_a_tag_in_an_answer_is_text(family, tag, read):
    reader, (quoting, plain) = read(
        [chat(answer=f"Write {tag}.", image="a.png"), chat(image="a.png")], family
    )
    assert reader.tokenizer.decode(quoting.input_ids[quoting.weights > 0]) == f"Write {tag}.<|im_end|>"
    token = reader.tokenizer.image_token_id
    assert (quoting.input_ids == token).sum() == (plain.input_ids == token).sum()


def test_media_is_no_target_and_is_never_cut_in_half(read):
    record = chat(images=["a.png", "a.png"])
    record["messages"] *= 2
    reader, (whole,) = read([record], train_on="all")
    is_slot = whole.input_ids == reader.tokenizer.image_token_id
    assert not whole.weights[is_slot].any() and whole.weights[~is_slot][1:].all()
    _, (cut,) = read([record], train_on="all", too_long="cut", max_seq_len=int(is_slot.nonzero()[0][-2]))
    assert (
        len(cut.media) == 1 and (cut.input_ids == reader.tokenizer.image_token_id).sum() == cut.media[0].slots
    )


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "mistral3", "lfm2_vl"])
@pytest.mark.parametrize("limit", [4, 9, 20])
def test_no_shape_of_image_passes_the_token_limit(family, limit, read, tmp_path):
    shapes = [(1, 1), (300, 300), (350, 90), (100, 333), (31, 12)]
    for number, shape in enumerate(shapes):
        vision.picture(*shape).save(tmp_path / f"{number}.png")
    records = [chat(image=f"{number}.png") for number in range(len(shapes))]
    reader, samples = read(records, family, {"max_image_tokens": limit})
    assert all(0 < (sample.input_ids == reader.tokenizer.image_token_id).sum() <= limit for sample in samples)


def test_processor_settings_and_the_frame_count_are_obeyed(read, tmp_path):
    vision.write_video(tmp_path / "a.mkv", [vision.picture(16, 16, n) for n in range(9)])
    records = [chat(image="a.png"), chat("What?", video="a.mkv")]
    settings = {"processor": {"do_image_splitting": False}, "video_frames": 3}
    slots = [
        [sample.media[0].slots for sample in read(records, "smolvlm", media)[1]] for media in ({}, settings)
    ]
    assert slots == [[20, 16], [4, 12]]


@pytest.mark.parametrize("family", vision.WITH_VIDEO)
@pytest.mark.parametrize(
    "settings", [{"video_frames": 2}, {"processor": {"video_processor": {"num_frames": 2}}}], ids=str
)
def test_a_frame_count_holds_here_and_in_the_processor_that_is_saved(family, settings, read, tmp_path):
    frames = [vision.picture(16, 16, n) for n in range(9)]
    vision.write_video(tmp_path / "a.mkv", frames)
    reader, (sample,) = read([chat("What?", video="a.mkv")], family, settings)
    about = {"total_num_frames": 9, "fps": vision.FPS, "duration": 9 / vision.FPS}
    served = reader.processor.video_processor(videos=[frames], video_metadata=[about], return_tensors="pt")
    key = "pixel_values" if family == "smolvlm" else "pixel_values_videos"
    torch.testing.assert_close(reader.load(sample.media[0])[key], served[key])
    assert reader.edited_files and sample.media[0].slots == {"smolvlm": 8, "gemma4": 128}.get(family, 4)


def test_the_transform_gives_one_record_what_the_file_gives(read):
    reader, (sample,) = read([chat(image="a.png")])
    found = ChatTransform(reader)(chat(image=vision.picture(40, 24)))
    assert (found.pop("labels")[0] >= 0).tolist() == (sample.weights > 0).tolist() and found.pop(
        "attention_mask"
    ).all()
    torch.testing.assert_close(found, arguments(reader, sample))


@pytest.mark.parametrize("name", ["media", "media_sizes", "media_files"])
def test_a_damaged_cache_of_media_is_made_anew(name, read, tmp_path, monkeypatch):
    monkeypatch.setenv("HP_CACHE", str(tmp_path / "cache"))
    _, (expected,) = read([chat(image="a.png")])
    (file,) = tmp_path.glob(f"cache/tokens/*/{name}")
    file.write_bytes(b"\x07" + file.read_bytes()[1:])
    with nullcontext() if name == "media_files" else pytest.raises(DataError, match="is damaged"):
        read(tmp_path / "records.jsonl")
    assert read(tmp_path / "records.jsonl")[1][0].media == expected.media


def test_an_image_that_changes_is_read_again_or_refused(read, tmp_path):
    reader, (before,) = read([chat(image="a.png")])
    vision.picture(16, 16).save(tmp_path / "a.png")
    with pytest.raises(DataError, match="a.png has changed"):
        reader.load(before.media[0])
    assert read(tmp_path / "records.jsonl")[1][0].media[0].slots == 4 != before.media[0].slots


def test_a_url_is_fetched_only_when_that_is_allowed(read, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        records = [chat(image=f"http://127.0.0.1:{server.server_port}/a.png"), chat(image="a.png")]
        try:
            with pytest.raises(DataError, match="data.fetch_urls=true"):
                read(records)
            reader, (fetched, local) = read(records, media={"fetch_urls": True})
            monkeypatch.setattr("hp_data_vlm.reader.MAX_FETCHED_BYTES", 10)
            with pytest.raises(DataError, match="a.png is over the limit of 10 bytes"):
                read(records[:1], media={"fetch_urls": True})
        finally:
            server.shutdown()
    torch.testing.assert_close(arguments(reader, fetched), arguments(reader, local))


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_a_collated_batch_has_the_loss_of_its_records(family, vlms, tmp_path):
    file, chats = vision.write_mixed_records(tmp_path, video=family in vision.WITH_VIDEO)
    reader, model = Media(vlms(family)), oracle.load(vlms(family))
    dataset = MediaDataset(load_dataset(str(file), reader.tokenizer, DataConfig(media=reader)), reader)
    batch = next(iter(torch.utils.data.DataLoader(dataset, 5, collate_fn=collate)))
    expected = oracle.mean_loss(model, vision.as_documents(vlms(family), chats[:5]))
    torch.testing.assert_close(model(**batch).loss, expected)
