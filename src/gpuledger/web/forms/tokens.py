"""The forms that make a token, and that revoke one."""

from gpuledger.api import Ledger
from gpuledger.core.errors import InputError
from gpuledger.core.findings import Finding
from gpuledger.core.formatting import moment
from gpuledger.model.results.receipts import Effect, fingerprint
from gpuledger.web.forms.form import Draft, Field, FieldError, Form, Values, as_choices
from gpuledger.web.views import Views

_TOKENS = ("/tokens", "Tokens")
_ROLES = {
    "team": "A team, which sees only its own",
    "department": "A department, which sees its teams",
    "user": "A user, who sees only their own workloads",
    "finance": "Finance, which sees everything",
    "admin": "An admin, who can also change the books",
}
_FOR_THE_FLEET = ("finance", "admin")
_LIVES = {"90d": "In 90 days", "30d": "In 30 days", "365d": "In a year", "never": "Never"}


class MakeToken(Form):
    name, button, back = "token", "Make the token", _TOKENS

    def draft(self, views: Views, values: Values) -> Draft:
        roles = {role: text for role, text in _ROLES.items() if role != "department" or views.features().departments}
        whose = "Its exact name. Leave this empty for finance and for an admin."
        fields = [
            Field("name", "Name", help="Who will use it. The log calls them by this name.", is_required=True),
            Field("role", "For", "choice", "", True, roles),
            Field("holder", "Whose figures it sees", help=whose, choices=as_choices(views.teams())),
            Field("expires", "Expires", "choice", "", True, _LIVES),
        ]
        return Draft("Make a token", "A token signs a person in, and lets a script read the API.", fields)

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        role, holder = values["role"], values["holder"]
        if role not in _ROLES:
            raise FieldError("role", "Choose one from the list.")
        if role in _FOR_THE_FLEET and holder:
            raise FieldError("holder", "Such a token sees every team. Leave this empty, or choose another kind.")
        if role not in _FOR_THE_FLEET and not holder:
            raise FieldError("holder", f"Name the {role}.")
        token, secret = ledger.create_token(
            team=[holder] if role == "team" else [],
            department=[holder] if role == "department" else [],
            user=holder if role == "user" else None,
            admin=role == "admin",
            finance=role == "finance",
            name=values["name"],
            expires=None if values["expires"] == "never" else values["expires"],
        )
        ends = f"expires on {moment(token.expires_at, ledger.timezone)[:10]}" if token.expires_at else "never expires"
        doubts = ledger._doubts_about_teams(token.teams)
        return Effect(
            headline=f"Make the token “{token.name}” for {token.holder}",
            terms=fingerprint(token.name, token.holder),
            sentences=[f"It is for {_ROLES[role][0].lower()}{_ROLES[role][1:]}. It {ends}."],
            findings=[Finding("unknown_team", "warning", holder, doubt, "") for doubt in doubts],
            secret=secret,
        )


class RevokeToken(Form):
    name, button, back = "revoke-token", "Revoke it", _TOKENS

    def draft(self, views: Views, values: Values) -> Draft:
        active = (one for one in views.tokens() if one.status == "active")
        choices = {one.id: f"{one.name or 'No name'}, for {one.holder} ({one.id})" for one in active}
        if not choices:
            return Draft("Revoke a token", "No token is active.")
        about = "It stops working at once, and whoever signed in with it is signed out."
        return Draft("Revoke a token", about, [Field("id", "Token", "choice", "", True, choices)])

    def decide(self, ledger: Ledger, values: Values) -> Effect:
        if not any(one.id == values["id"] and one.status == "active" for one in ledger.tokens()):
            raise InputError("That token is not active.")
        token = ledger.revoke_token(values["id"])
        is_last = token.role == "admin" and not any(
            one.role == "admin" and one.status == "active" for one in ledger.tokens()
        )
        last = Finding("last_admin", "warning", token.id, "This is the last admin's token in the ledger.", "")
        return Effect(
            headline=f"Revoke the token {f'“{token.name}”' if token.name else token.id} of {token.holder}",
            terms=fingerprint(token.id, is_last),
            sentences=["It stops working at once, and cannot be made to work again."],
            findings=[last] if is_last else [],
        )
