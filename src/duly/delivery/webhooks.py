"""A webhook, signed as the Standard Webhooks specification says."""

from datetime import UTC, datetime

from pydantic_core import from_json, to_json
from standardwebhooks import Webhook as Signer

from duly.delivery import outcomes
from duly.delivery.extensions import NotSent, Sender
from duly.errors import InvalidValue
from duly.graph.differences import differences


class WebhookSender(Sender):
    def parts(self) -> list[str]:
        value = self.message.value
        for change in differences(value, from_json(to_json(value, inf_nan_mode="null"))):
            raise InvalidValue(
                f"output{change.path} is {change.sent}, which JSON does not have, so channel "
                f"{self.name!r} could not read it. Use None or text in its place."
            )
        return super().parts()

    def send(self, parts: list[str], index: int, key: str) -> None:
        message, now = self.message, datetime.now(UTC)
        about = {"id": key, "job": message.name, "run": message.run, "slot": message.slot}
        body = to_json(about | {"text": message.text, "output": message.value})
        headers = {"Content-Type": "application/json", "User-Agent": "duly", "Idempotency-Key": key}
        headers |= {"webhook-id": key, "webhook-timestamp": str(int(now.timestamp()))}
        if dict(self.channel)["secret"]:  # as it is written: an empty variable is an error
            headers["webhook-signature"] = self._signer().sign(key, now, body.decode())
        response = outcomes.request("POST", self.option("webhook"), data=body, headers=headers)
        if failure := outcomes.of_response(response):
            raise failure

    def _signer(self) -> Signer:
        """A secret in the specification's form is Base64. Any other is used as it stands."""
        secret = self.option("secret")
        try:
            return Signer(secret if secret.startswith("whsec_") else secret.encode())
        except Exception:  # it raises several kinds
            raise NotSent("its `secret` is empty, or not Base64 after whsec_", final=True) from None
