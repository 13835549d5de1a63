# This file makes the directory a Terragrunt unit.
