# `plan` in one job and `apply` in another, on hosted runners. Each job needs providerfs on its PATH, so add your
# step for that. The archive holds links in place of the providers, and the second job restores what the lock file names.
name: apply
on:
  push: {branches: [main]}
jobs:
  plan:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: hashicorp/setup-terraform@v3
        with: {terraform_version: 1.15.5}
      - run: providerfs run -- terraform init -input=false
      - run: providerfs run -- terraform plan -input=false -out=tfplan
      # An artifact keeps neither links nor modes, but tar does. A plan can hold secrets, so keep it briefly.
      - run: tar -cf plan.tar tfplan .terraform .terraform.lock.hcl
      - uses: actions/upload-artifact@v4
        with: {name: plan, path: plan.tar, retention-days: 1}
  apply:
    needs: plan
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: hashicorp/setup-terraform@v3
        with: {terraform_version: 1.15.5}
      - uses: actions/download-artifact@v4
        with: {name: plan}
      - run: tar -xf plan.tar
      - run: providerfs run -- terraform apply -input=false tfplan
