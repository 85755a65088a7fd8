"""The same samples, written in each text layout. A writer takes (id, caption) pairs and gives files."""

import csv
import io
import json
import tarfile


def table(header, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def dump(value, indent=None):
    return json.dumps(value, ensure_ascii=False, indent=indent) + "\n"


# File name, layout, header, and the row for an id and a caption.
TABLES = {
    "huggingface_csv": ("metadata.csv", "huggingface", ["file_name", "text"], lambda i, c: [f"{i}.mp4", c]),
    "webvid": (
        "results.csv",
        "webvid",
        ["videoid", "contentUrl", "duration", "page_dir", "name"],
        lambda i, c: [i, "https://example.com/a.mp4", "PT11S", "", c],
    ),
    "openvid": (
        "OpenVid.csv",
        "openvid",
        ["video", "caption", "aesthetic score"],
        lambda i, c: [f"{i}.mp4", c, 5.4],
    ),
    "opensora": ("clips.csv", "opensora", ["fps", "text", "path"], lambda i, c: [24, c, f"{i}.mp4"]),
}


def _table_writer(file, header, row):
    return lambda pairs: {file: table(header, [row(*pair) for pair in pairs])}


def _msrvtt(pairs):
    videos = [{"video_id": i, "split": "train"} for i in dict(pairs)]
    sentences = [{"video_id": i, "caption": c} for i, c in pairs]
    return {"videodatainfo.json": dump({"info": {"year": 2016}, "videos": videos, "sentences": sentences}, 1)}


def _coco(pairs):
    ids = {name: number for number, name in enumerate(dict(pairs))}
    images = [{"id": number, "file_name": f"{name}.mp4"} for name, number in ids.items()]
    annotations = [{"image_id": ids[name], "caption": caption} for name, caption in pairs]
    return {"captions.json": dump({"images": images, "annotations": annotations}, 1)}


WRITERS = {
    "coco": ("coco", _coco),
    "flickr8k": ("flickr8k", lambda pairs: {"token.txt": "".join(f"{i}.mp4#0\t{c}\n" for i, c in pairs)}),
    **{
        key: (layout, _table_writer(file, header, row)) for key, (file, layout, header, row) in TABLES.items()
    },
    "vgen": ("vgen", lambda pairs: {"list.txt": "".join(f"{i}.mp4|||{c}\n" for i, c in pairs)}),
    "two_files": (
        "two_files",
        lambda pairs: {
            "videos.txt": "".join(f"{i}.mp4\n" for i, _ in pairs),
            "prompt.txt": "".join(f"{c}\n" for _, c in pairs),
        },
    ),
    "huggingface_jsonl": (
        "huggingface",
        lambda pairs: {
            "metadata.jsonl": "".join(dump({"file_name": f"{i}.mp4", "text": c}) for i, c in pairs)
        },
    ),
    "record_lines": (
        "records",
        lambda pairs: {"clips.json": "".join(dump({"path": f"{i}.mp4", "cap": [c]}) for i, c in pairs)},
    ),
    "record_list": (
        "records",
        lambda pairs: {"clips.json": dump([{"video_path": f"{i}.mp4", "caption": c} for i, c in pairs], 1)},
    ),
    "id_map": ("id_map", lambda pairs: {"annotations.json": dump({i: {"caption": c} for i, c in pairs}, 1)}),
    "name_map": ("id_map", lambda pairs: {"clips.json": dump({f"{i}.mp4": [c] for i, c in pairs})}),
    "msrvtt": ("msrvtt", _msrvtt),
}
ONE_LINE_CAPTIONS = {"flickr8k", "vgen", "two_files"}
