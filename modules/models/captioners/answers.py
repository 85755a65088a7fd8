"""Turns a chat model's answer into a caption, which speaks of the scene and not of the video."""

import re

_MEDIUM = r"(?:video clip|video|clip|footage|image|picture|photograph|photo|scene|shot|frame|sequence)s?"
_THIS = rf"(?:the|this|these) (?:(?:short|first|opening|provided|given) )?{_MEDIUM}(?: of {_MEDIUM})?"
_SHOWS = (
    r"(?:(?:show(?:case)?|depict|feature|capture|display|present|portray|illustrate|contain)s?"
    r"|(?:begins?|starts?|opens?) (?:with|by showing)|focuse?s? on|(?:is|are) (?:of|about)|is(?= an? ))"
)
_WE_SEE = r"(?:we|you|one) (?:can )?see"
_PREAMBLE = re.compile(
    r"(?:(?:sure|certainly|okay|of course)[,.!] )?"
    r"(?:here(?:'s|\u2019s| is) [^:.]*:|(?:caption|description):) ",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(
    rf"(?:{_THIS} {_SHOWS}(?: that| how)?:?|(?:in|throughout) {_THIS}(?:,|(?= {_WE_SEE}| an? | there ))"
    r"|(?:this is )?an? (?:short )?(?:video|clip|video clip) (?:of|showing)|this is(?= an? )"
    rf"|{_WE_SEE}(?: that)?) (?!and |or )",
    re.IGNORECASE,
)
_END = r"[.!?\u3002\uff01\uff1f\u0964][\"'\u201d\u2019)]*"
_SENTENCE = re.compile(rf".+?(?:(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St)){_END}(?: |$|(?<=[^\x00-\u2fff]))|$)")
_CLAUSE_END = re.compile(r"[,;:\uff0c\u3001](?!\d)")
_DANGLING = re.compile(r"(?: (?:an?|the|and|or|of|in|on|at|to|by|with|from|is|are|its|his|her|their))+$")
_REPEATS = re.compile(r"(?<![A-Za-z])([^\W\d].{1,200}?)\1{2,}")
_MARKUP = re.compile(r"\*\*|^ *(?:#+ .*|[-*] |\d+\. )", re.MULTILINE)


def caption_from(answer: str, is_cut: bool = False) -> str:
    """One line without lead-ins or repeats. An answer that `is_cut` short loses its unfinished end."""
    text = " ".join(_MARKUP.sub("", answer.rpartition("</think>")[2]).split())
    if preamble := _PREAMBLE.match(text):
        text = text[preamble.end() :]
    if re.fullmatch(r'"[^"]*"', text):
        text = text[1:-1]
    if is_cut:
        text = _before_loop(text)
    sentences = [found.strip() for found in _SENTENCE.findall(text)]
    if is_cut and sentences and not re.search(f"{_END}$", sentences[-1]):
        sentences = sentences[:-1] or [_whole_clauses(sentences[0])]
    return " ".join(dict.fromkeys(map(_without_lead_in, sentences)))


def _before_loop(text: str) -> str:
    """A text that ends by saying something over and over, up to the first time that it has said it."""
    for found in _REPEATS.finditer(text + " "):
        if found[1].startswith(text[found.end() :]):
            return text[: found.end(1)].rstrip()
    return text


def _whole_clauses(sentence: str) -> str:
    ends = [found.start() for found in _CLAUSE_END.finditer(sentence) if found.start() > len(sentence) / 4]
    return (sentence[: ends[-1]] if ends else _DANGLING.sub("", sentence)) + "."


def _without_lead_in(sentence: str) -> str:
    while lead_in := _LEAD_IN.match(sentence):
        rest = sentence[lead_in.end() :]
        sentence = rest[:1].upper() + rest[1:]
    return sentence
