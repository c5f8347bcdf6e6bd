"""Removes credentials from text that is logged or stored.

Each repetition in these patterns is bounded or ends in a match, so the time is linear in the text.
"""

import base64
import re

_MASK = "***"
_CONTEXT_LENGTH = 80

_URL_PASSWORD = r"(://[^\s:/@]*:)(?!\d+/)[^\s@]{0,1000}+(?:@[^\s/@]*)*(?=@)"
_URL_TOKEN = r"(https?://)[\w.~%-]{20,1000}+(?=@)"
_PRIVATE_KEY = r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:(?!-----END)[\s\S])*+"
_AUTHORIZATION = (
    r"""(authorization["']?\s?[:=,]\s?b?["']?"""
    r"""(?:(?:basic|token|negotiate|ntlm|api-?key)\s{1,8}|(?=[\w.+/=-]{16})(?!aws4-)))[^\s"',;]+"""
)
_COOKIE = r"(\bcookie:\s)(?=[\w.-]{1,100}=)[^\n]+"

# A closing quote is optional, since the text may have been truncated. ODBC quotes with braces.
_VALUE = (
    r"""(?:b?"(?:\\.|[^"\n])*+"?|b?'(?:\\.|[^'\n])*+'?"""
    r"""|(?<==)\{(?:\}\}|[^}\n])*+\}?|[^\s&"',;]+)"""
)
_KEY_NAME = (
    r"(?:access|account|api|app|application|auth|client|encryption|functions|license|master"
    r"|private|session|signing|storage|subscription).?key"
)
_PASSWORD_NAME = r"(?:pass(?:word|wd|phrase)|(?<![a-z])pwd)"
_SECRET_NAME = (
    rf"(?:{_PASSWORD_NAME}|{_KEY_NAME}|(?:secret(?:.access)?|token|credentials?|signature)"
    r"(?:.?key)?|(?<![a-z/])(?:sig|sas|jwt)|(?<=[_;?&])pass)"
)
_ASSIGNMENT = r"""(?:["']?\s?=(?!=)\s?|["']:\s?|:\s?(?=["']))"""
_HEADER_NAME = rf"(?:{_PASSWORD_NAME}|{_KEY_NAME}|[_-](?:token|secret))"
_NAMED_SECRET = rf"({_SECRET_NAME}{_ASSIGNMENT}|{_HEADER_NAME}:\s|Bearer\s){_VALUE}"

_SECRET_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        _PRIVATE_KEY,
        _URL_PASSWORD,
        _URL_TOKEN,
        _AUTHORIZATION,
        _COOKIE,
        _NAMED_SECRET,
    )
]
_BASIC_CREDENTIALS = re.compile(r"(\bBasic\s{1,8})([a-z0-9+/]{4,}+)={0,2}", re.IGNORECASE)

# Neither the end of a name such as partition_key, nor a directory such as /key=a/.
_KEY_ASSIGNMENT = re.compile(
    rf"""(?:(?<![\w/-])key|(?-i:(?<=[A-Z]_)KEY))=(?![=)`]|\.\.\.|["'](?:\s|$))({_VALUE})""",
    re.IGNORECASE,
)
_IDENTIFIER_CONTEXT = re.compile(
    r"(?:(?:partition|run|asset|step|primary|foreign|sort|join|unique|duplicate)[ _.]"
    r"|(?:run|step|window|partition|asset)\w{0,20}\([^()]*)\Z",
    re.IGNORECASE,
)
_DATE_OR_CONSTANT = re.compile(r"""["']?(?:\d{4}-\d\d[\d:T.+Z-]*|\d{1,8}|None)["']?[).:]*""")
_CODE_EXPRESSION = re.compile(r"[A-Za-z_.]+(?:[()\[].*)?")


def redact_secrets(text: str) -> str:
    """Returns `text` with its passwords, tokens and keys replaced by `***`."""
    for pattern in _SECRET_PATTERNS:
        text = pattern.sub(rf"\1{_MASK}", text)
    return _KEY_ASSIGNMENT.sub(_redact_key, _BASIC_CREDENTIALS.sub(_redact_basic_credentials, text))


def _redact_basic_credentials(match: re.Match[str]) -> str:
    """Outside a header, "basic" is a credential only before the Base64 of `user:password`."""
    try:
        decoded = base64.b64decode(match[2] + "==").decode()
    except ValueError:
        return match[0]
    return match[1] + _MASK if ":" in decoded and decoded.isprintable() else match[0]


def _redact_key(match: re.Match[str]) -> str:
    """`key=` is a credential unless its context or value shows an identifier or source code."""
    context = match.string[max(0, match.start() - _CONTEXT_LENGTH) : match.start()]
    value = match[1]
    is_identifier = not context.endswith(("?", "&", ";")) and (
        _DATE_OR_CONSTANT.fullmatch(value)
        or (context.rstrip(" ").endswith(("(", ",")) and _CODE_EXPRESSION.fullmatch(value))
        or _IDENTIFIER_CONTEXT.search(context)
    )
    return match[0] if is_identifier else match[0].removesuffix(value) + _MASK
