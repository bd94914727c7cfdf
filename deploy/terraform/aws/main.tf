# Prepares AWS for node-authorizer. This file finds out what it can from the control-plane instances, and hands it to
# server/ and nodes/, which make the resources.

terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
  }
}

data "aws_caller_identity" "current" {}

data "aws_region" "current" {}

data "aws_instances" "by_address" {
  for_each = toset(var.control_plane_addresses)

  instance_state_names = ["pending", "running", "stopping", "stopped"]

  filter {
    name   = "private-ip-address"
    values = [each.key]
  }

  dynamic "filter" {
    for_each = var.vpc_id == null ? [] : [var.vpc_id]

    content {
      name   = "vpc-id"
      values = [filter.value]
    }
  }

  lifecycle {
    postcondition {
      condition     = length(self.ids) > 0
      error_message = "No instance in ${data.aws_region.current.region} has the address ${each.key}. Check the provider's account and region, and vpc_id. If the machine was replaced, update control_plane_addresses."
    }

    postcondition {
      condition     = length(self.ids) < 2
      error_message = "Several instances have the address ${each.key}: ${join(", ", self.ids)}. Set vpc_id to the cluster's VPC."
    }
  }
}

# Leave get_user_data off. A control plane's user data can hold the CA's key, and without it the state gets only a hash.
data "aws_instance" "control_plane" {
  for_each = data.aws_instances.by_address

  instance_id = each.value.ids[0]

  lifecycle {
    postcondition {
      condition     = self.iam_instance_profile != null && self.iam_instance_profile != ""
      error_message = "The instance at ${each.key} has no instance profile. Attach one, because the server calls EC2 with its role."
    }

    postcondition {
      condition     = self.iam_instance_profile != var.instance_profile
      error_message = "instance_profile is the control plane's own profile. Give the nodes another, or they would have the server's permissions."
    }
  }
}

data "aws_iam_instance_profile" "control_plane" {
  for_each = toset([for instance in data.aws_instance.control_plane : instance.iam_instance_profile])

  name = each.key

  lifecycle {
    postcondition {
      condition     = self.role_name != null && self.role_name != ""
      error_message = "The control plane's instance profile ${each.key} has no role. Add one, because the server calls EC2 with it."
    }
  }
}

# The balancer sends to an instance's primary interface, so that interface's subnet and groups are the ones that count.
data "aws_network_interface" "control_plane" {
  for_each = data.aws_instance.control_plane

  id = each.value.network_interface_id
}

data "aws_security_group" "control_plane" {
  for_each = toset(flatten([for nic in data.aws_network_interface.control_plane : tolist(nic.security_groups)]))

  id = each.key
}

data "aws_vpc" "cluster" {
  id = local.vpc_ids[0]

  lifecycle {
    precondition {
      condition     = length(local.vpc_ids) == 1
      error_message = "control_plane_addresses names instances in several VPCs: ${join(", ", local.vpc_ids)}. Check the addresses, and set vpc_id."
    }
  }
}

data "aws_subnet" "nodes" {
  count = var.subnet_ids == null ? 0 : length(var.subnet_ids)

  id = var.subnet_ids[count.index]

  lifecycle {
    postcondition {
      condition     = self.vpc_id == data.aws_vpc.cluster.id
      error_message = "The subnet ${var.subnet_ids[count.index]} is not in the control plane's VPC, ${data.aws_vpc.cluster.id}."
    }
  }
}

locals {
  # A balancer's name is the most restricted: 32 letters, digits and dashes. The hash keeps two clusters apart when
  # their names differ only in what was cut off or replaced.
  slug = trim(substr(replace(lower(var.cluster_name), "/[^a-z0-9]+/", "-"), 0, 18), "-")
  name = join("-", compact(["join", local.slug, substr(sha256(var.cluster_name), 0, 8)]))

  vpc_ids = distinct([for nic in data.aws_network_interface.control_plane : nic.vpc_id])

  subnets_by_zone = { for nic in data.aws_network_interface.control_plane : nic.availability_zone => nic.subnet_id... }

  # A rule in one group is enough to open an instance, and its other groups may be shared with unrelated machines. So
  # prefer the groups that are named for the control plane, and then those that the workers do not have.
  derived_security_group_ids = flatten([
    for nic in data.aws_network_interface.control_plane : coalescelist(
      [for id in nic.security_groups : id if can(regex("(?i)control.?plane|master", data.aws_security_group.control_plane[id].name))],
      [for id in nic.security_groups : id if !contains(var.node_security_group_ids, id)],
      tolist(nic.security_groups),
    )
  ])
  control_plane_security_group_ids = toset(coalesce(var.control_plane_security_group_ids, local.derived_security_group_ids))

  # A control plane with public addresses is probably in subnets with no NAT gateway, where nodes need them too.
  subnets_are_public = var.subnet_ids == null && alltrue([
    for instance in data.aws_instance.control_plane : instance.public_ip != null && instance.public_ip != ""
  ])
}

module "server" {
  source = "./server"

  name        = local.name
  server_name = var.server_name
  region      = data.aws_region.current.region
  vpc_id      = data.aws_vpc.cluster.id
  vpc_has_dns = data.aws_vpc.cluster.enable_dns_support && data.aws_vpc.cluster.enable_dns_hostnames

  # A balancer takes only one subnet in each zone.
  subnet_ids = [for ids in local.subnets_by_zone : sort(ids)[0]]

  instance_ids       = { for address, instance in data.aws_instance.control_plane : address => instance.instance_id }
  autoscaling_groups = var.control_plane_autoscaling_groups
  role_names         = [for profile in data.aws_iam_instance_profile.control_plane : profile.role_name]
  kms_key_arn        = var.kms_key_arn
  assume_role_arns   = var.assume_role_arns

  control_plane_security_group_ids = local.control_plane_security_group_ids
  create_control_plane_rules       = var.create_control_plane_rules
  client_security_group_ids = merge(
    { nodes = module.nodes.security_group_id },
    { for id in toset(var.node_security_group_ids) : id => id },
  )

  create_dns_record = var.create_dns_record
  dns_zone_id       = var.dns_zone_id
}

module "nodes" {
  source = "./nodes"

  name         = local.name
  cluster_name = var.cluster_name
  vpc_id       = data.aws_vpc.cluster.id

  instance_profile        = var.instance_profile
  create_instance_profile = var.create_instance_profile

  control_plane_security_group_ids = local.control_plane_security_group_ids
  create_control_plane_rules       = var.create_control_plane_rules
  node_security_group_ids          = var.node_security_group_ids
  api_server_port                  = var.api_server_port
  extra_control_plane_ports        = var.extra_control_plane_ports

  pool = var.user_data == null ? null : {
    name          = coalesce(var.pool_name, "${var.cluster_name}-workers")
    user_data     = var.user_data
    image         = var.node_image
    instance_type = var.instance_type
    subnet_ids    = var.subnet_ids == null ? distinct(flatten(values(local.subnets_by_zone))) : data.aws_subnet.nodes[*].id
    public_ip     = var.public_ip != null ? var.public_ip : local.subnets_are_public ? true : null
    initial_size  = var.initial_size
    min_size      = var.min_size
    max_size      = var.max_size
    disk_size     = var.disk_size
    key_name      = var.key_name
    tags          = var.tags
  }
}
