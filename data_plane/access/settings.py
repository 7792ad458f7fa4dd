"""Settings for API keys, secrets, teams and TLS."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.access.addresses import is_secure_url
from data_plane.runtime.settings import RELOADABLE, SECRET, check_names

MAX_LIMIT = 10**15
_Limit = Annotated[int, Meta(ge=0, le=MAX_LIMIT)]


class TeamSettings(Struct, frozen=True):
    """A team. A limit of 0 means unlimited."""

    name: Annotated[str, Meta(description="the name that API keys refer to")]
    models: Annotated[
        tuple[str, ...] | None,
        Meta(description="the models and routes that it may use (default: all)"),
    ] = None
    weight: Annotated[
        float, Meta(ge=0.001, le=1000, description="its share of the engines under contention")
    ] = 1.0
    priority: Annotated[
        Literal["low", "normal", "high"], Meta(description="its priority class in the queue")
    ] = "normal"
    max_concurrency: Annotated[
        int, Meta(ge=0, le=MAX_LIMIT, description="its limit on concurrent requests")
    ] = 0
    requests_per_minute: Annotated[
        int, Meta(ge=0, le=MAX_LIMIT, description="its limit on requests per minute")
    ] = 0
    tokens_per_minute: Annotated[
        int,
        Meta(ge=0, le=MAX_LIMIT, description="its limit on prompt plus output tokens per minute"),
    ] = 0
    tokens_per_day: Annotated[
        int,
        Meta(ge=0, le=MAX_LIMIT, description="its limit on prompt plus output tokens per UTC day"),
    ] = 0
    private_cache: Annotated[
        bool, Meta(description="share no cached prefix with other teams; false opts out")
    ] = True
    tokens_per_month: Annotated[
        int,
        Meta(
            ge=0, le=MAX_LIMIT, description="its limit on prompt plus output tokens per UTC month"
        ),
    ] = 0
    cached_token_weight: Annotated[
        float, Meta(ge=0, le=1, description="what a cached prompt token counts against its limits")
    ] = 1.0
    max_limit_wait: Annotated[
        float,
        Meta(ge=0, le=300, description="seconds that a request may wait for a per-minute limit"),
    ] = 0.0
    per_key_max_concurrency: Annotated[
        int,
        Meta(
            ge=0, le=MAX_LIMIT, description="the default max_concurrency of each key or JWT subject"
        ),
    ] = 0
    per_key_requests_per_minute: Annotated[
        int,
        Meta(
            ge=0,
            le=MAX_LIMIT,
            description="the default requests_per_minute of each key or JWT subject",
        ),
    ] = 0
    per_key_tokens_per_minute: Annotated[
        int,
        Meta(
            ge=0,
            le=MAX_LIMIT,
            description="the default tokens_per_minute of each key or JWT subject",
        ),
    ] = 0
    per_key_tokens_per_day: Annotated[
        int,
        Meta(
            ge=0, le=MAX_LIMIT, description="the default tokens_per_day of each key or JWT subject"
        ),
    ] = 0
    per_key_tokens_per_month: Annotated[
        int,
        Meta(
            ge=0,
            le=MAX_LIMIT,
            description="the default tokens_per_month of each key or JWT subject",
        ),
    ] = 0


class SubjectSettings(Struct, frozen=True):
    """The limits of one JWT subject. A limit that is not set is its team's `per_key_` default."""

    name: Annotated[str, Meta(description="the JWT's subject")]
    max_concurrency: Annotated[
        _Limit | None, Meta(description="its limit on concurrent requests")
    ] = None
    requests_per_minute: Annotated[
        _Limit | None, Meta(description="its limit on requests per minute")
    ] = None
    tokens_per_minute: Annotated[
        _Limit | None, Meta(description="its limit on tokens per minute")
    ] = None
    tokens_per_day: Annotated[
        _Limit | None, Meta(description="its limit on tokens per UTC day")
    ] = None
    tokens_per_month: Annotated[
        _Limit | None, Meta(description="its limit on tokens per UTC month")
    ] = None


class OidcSettings(Struct, frozen=True):
    """An OpenID Connect provider whose JWTs are accepted as API keys."""

    issuer: Annotated[str, Meta(description="the provider's HTTPS URL, exactly as in `iss`")]
    audience: Annotated[
        tuple[str, ...],
        Meta(description="the value that `aud` must have, or a list of such values"),
    ]
    team_claim: Annotated[
        str, Meta(description="the claim that names the team, or lists groups that include it")
    ] = "team"

    def __post_init__(self) -> None:
        if not is_secure_url(self.issuer):
            raise ValueError("issuer must be an https:// URL, or an http:// URL on loopback")
        if not (self.audience and all(self.audience) and self.team_claim):
            raise ValueError("audience and team_claim must not be empty")


class AccessSettings(Struct, frozen=True):
    """Secrets, teams and TLS."""

    api_key: Annotated[
        tuple[str, ...],
        Meta(
            description="an API key: SECRET, or name=NAME,key=SECRET or key_sha256=HASH, with "
            "optional ,team=TEAM ,priority=low|normal|high ,max_concurrency=N "
            ",requests_per_minute=N ,tokens_per_minute=N ,tokens_per_day=N ,tokens_per_month=N",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ()
    team: Annotated[
        tuple[TeamSettings, ...],
        Meta(description="a team, with its models and limits; [[team]] in the config file"),
        RELOADABLE,
    ] = ()
    subject: Annotated[
        tuple[SubjectSettings, ...],
        Meta(description="the limits of one JWT subject; [[subject]] in the config file"),
        RELOADABLE,
    ] = ()
    oidc: Annotated[
        tuple[OidcSettings, ...],
        Meta(
            description="accept an identity provider's JWTs as API keys; [oidc] in the config file"
        ),
        RELOADABLE,
    ] = ()
    engine_secret: Annotated[
        str,
        Meta(
            description="the secret that engines send to attach and to fetch KV "
            "(default: with API keys, one that is generated in --state-dir)",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ""
    admin_secret: Annotated[
        str,
        Meta(
            description="the secret for admin calls and metrics "
            "(default: with API keys, one that is generated in --state-dir)",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ""
    encryption_secret: Annotated[
        tuple[str, ...],
        Meta(
            description="encrypts the reasoning and summaries that clients keep; further ones "
            "only decrypt (default: the admin secret, or one that is generated in --state-dir)",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ()
    state_dir: Annotated[
        str,
        Meta(description="where generated secrets are kept (default: $XDG_STATE_HOME/tokenplane)"),
    ] = ""
    insecure: Annotated[bool, Meta(description="listen beyond loopback without secrets")] = False
    tls_cert: Annotated[
        str,
        Meta(description="PEM certificate: listen with TLS, and present it when connecting"),
        RELOADABLE,
    ] = ""
    tls_key: Annotated[str, Meta(description="PEM private key of --tls-cert"), RELOADABLE] = ""
    tls_ca: Annotated[
        str,
        Meta(description="PEM CA certificate: connect with TLS, and trust only its certificates"),
        RELOADABLE,
    ] = ""
    tls_client_ca: Annotated[
        str,
        Meta(description="PEM CA certificate: require client certificates signed by it"),
        RELOADABLE,
    ] = ""
    tls_server_name: Annotated[
        str,
        Meta(description="the name to expect in a peer's certificate (default: its host)"),
        RELOADABLE,
    ] = ""

    def __post_init__(self) -> None:
        check_names("team", (team.name for team in self.team))
        check_names("subject", (subject.name for subject in self.subject))
        if len(self.oidc) > 1:
            raise ValueError("give only one oidc provider")
        if self.oidc and not self.team:
            raise ValueError("oidc needs a [[team]] for each team that its team_claim may name")

    @property
    def requires_key(self) -> bool:
        """Teams count even without a key, because theirs may be issued at run time."""
        return bool(self.api_key or self.team)
