# A stand-in for a cluster's control plane, for tests against moto. Environment variables point the provider at moto.

terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
  }
}

provider "aws" {
  region = "eu-west-1"
}

locals {
  cluster_tags = { "kubernetes.io/cluster/prod-x7" = "owned" }

  zones = {
    eu-west-1a = "10.0.1.0/24"
    eu-west-1b = "10.0.2.0/24"
  }
}

resource "aws_vpc" "cluster" {
  cidr_block           = "10.0.0.0/16"
  enable_dns_hostnames = true
}

resource "aws_subnet" "control_plane" {
  for_each = local.zones

  vpc_id            = aws_vpc.cluster.id
  availability_zone = each.key
  cidr_block        = each.value
}

resource "aws_security_group" "control_plane" {
  name   = "control-plane"
  vpc_id = aws_vpc.cluster.id
}

resource "aws_iam_role" "control_plane" {
  name = "control-plane"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_instance_profile" "control_plane" {
  name = "control-plane"
  role = aws_iam_role.control_plane.name
}

resource "aws_instance" "control_plane" {
  for_each = local.zones

  ami                    = "ami-12345678"
  instance_type          = "m6i.large"
  subnet_id              = aws_subnet.control_plane[each.key].id
  private_ip             = cidrhost(each.value, 10)
  vpc_security_group_ids = [aws_security_group.control_plane.id]
  iam_instance_profile   = aws_iam_instance_profile.control_plane.name

  # A test can look for this text in the state of the module under test, where it must not be.
  user_data = "control-plane-secret"

  tags = local.cluster_tags
}

# A worker that was there before the module, with a group of its own.
resource "aws_security_group" "worker" {
  name   = "workers"
  vpc_id = aws_vpc.cluster.id
}

# It has no fixed address, since moto would then record its groups only on its interface, where no filter finds them.
resource "aws_instance" "worker" {
  ami                    = "ami-12345678"
  instance_type          = "m6i.large"
  subnet_id              = aws_subnet.control_plane["eu-west-1a"].id
  vpc_security_group_ids = [aws_security_group.worker.id]
  tags                   = local.cluster_tags
}

# moto launches any AMI ID, but describes only images that exist. It records no architecture for a registered image, so
# this one is taken from an instance.
resource "aws_ami_from_instance" "node" {
  name               = "node"
  source_instance_id = aws_instance.control_plane["eu-west-1a"].id
}

output "node_image" {
  description = "An AMI that moto can launch."
  value       = aws_ami_from_instance.node.id
}

output "vpc_id" {
  description = "The control plane's VPC."
  value       = aws_vpc.cluster.id
}

output "worker_security_group_id" {
  description = "The group that only the existing worker has."
  value       = aws_security_group.worker.id
}
