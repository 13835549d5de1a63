# A job for a Linux runner that has providerfs, fuse3 and Terraform.
name: plan
on: pull_request
jobs:
  plan:
    runs-on: [self-hosted, linux]
    steps:
      - uses: actions/checkout@v4
      # The runner ends the processes that carry its tracking id, and the mount must outlive the job.
      - run: RUNNER_TRACKING_ID= providerfs mount --max-size 10Gi
      # Optional: fail if a lock file would not suit the team's Macs.
      - run: providerfs lock --check --platform linux_amd64,darwin_arm64 stacks
      - run: |
          providerfs run -- sh -c '
            ls -d stacks/*/ | xargs -P 8 -I {} sh -c "cd {} && terraform init && terraform plan"'
