"""The licence texts that every package must hold."""

_SENTENCES = {
    "Apache-2.0": "TERMS AND CONDITIONS FOR USE, REPRODUCTION, AND DISTRIBUTION",
    "GPL-2.0-only": "Version 2, June 1991",
    "BSD-2-Clause": "2. Redistributions in binary form must reproduce",
}


def missing_licences(folder):
    texts = [path.read_text() for path in (*folder.rglob("LICENSE"), *folder.rglob("LICENSES/*"))]
    return [name for name, sentence in _SENTENCES.items() if not any(sentence in text for text in texts)]
