"""A batched function behind FastAPI.

uvicorn --app-dir examples fastapi_app:app
curl '127.0.0.1:8000/score?text=two+words'
"""

from fastapi import FastAPI, HTTPException
from scorer import score

import inferry

app = FastAPI()


@app.get("/score")
async def score_text(text: str) -> dict[str, int]:
    try:
        return await score.aio(text)
    except (inferry.QueueFullError, inferry.DeadlineError) as error:
        raise HTTPException(error.status, str(error)) from error
