#!/usr/bin/env bash
# Installs MLServer in an environment of its own.
#
#   install_mlserver.sh FOLDER PYTHON
#
# It gets PYTHON's versions of the libraries, since that is what trains the models.
set -euo pipefail

env=$1/mlserver
if [ ! -e "$env/installed" ]; then
    same=$("$2" -m pip freeze | grep -E '^(scikit-learn|xgboost|xgboost-cpu|lightgbm)==')
    "$2" -m venv "$env"
    "$env/bin/python" -m pip install --quiet --upgrade pip
    # Its workers don't start on a later uvloop. With httptools, uvicorn reads requests faster.
    "$env/bin/python" -m pip install --quiet mlserver==1.7.1 mlserver-sklearn==1.7.1 \
        uvloop==0.21.0 httptools $same
    # These would bring a second XGBoost, with CUDA's libraries.
    "$env/bin/python" -m pip install --quiet --no-deps mlserver-xgboost==1.7.1 mlserver-lightgbm==1.7.1
    touch "$env/installed"
fi
