"""A batched function behind Flask. Each of gunicorn's processes batches its own requests.

gunicorn --chdir examples --workers 2 --threads 32 flask_app:app
gunicorn --chdir examples --workers 2 --worker-class gevent flask_app:app
curl '127.0.0.1:8000/score?text=two+words'
"""

from flask import Flask, request
from scorer import score

import inferry

app = Flask(__name__)


@app.get("/score")
def score_text() -> dict[str, int]:
    return score(request.args["text"])


@app.errorhandler(inferry.InferryError)
def refuse(error: inferry.InferryError) -> tuple[dict[str, str], int]:
    return {"error": str(error)}, error.status
