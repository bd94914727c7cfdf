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

  instance_state_names = local.instance_states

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

# Karpenter does not look up the root device of a custom image.
data "aws_ami" "root_device" {
  count = var.node_root_device == null ? 0 : 1

  include_deprecated = true

  filter {
    name   = "image-id"
    values = [var.node_image]
  }

  lifecycle {
    postcondition {
      condition     = self.root_device_name == var.node_root_device
      error_message = "The root device of ${var.node_image} is ${self.root_device_name}. Put that in node_root_device and in the EC2NodeClass's deviceName, or nodes would get a second disk, and keep the image's small, unencrypted one."
    }
  }
}

locals {
  # A balancer's name is the most restricted: 32 letters, digits and dashes. The hash keeps two clusters apart when
  # their names differ only in what was cut off or replaced.
  slug = trim(substr(replace(lower(var.cluster_name), "/[^a-z0-9]+/", "-"), 0, 18), "-")
  name = join("-", compact(["join", local.slug, substr(sha256(var.cluster_name), 0, 8)]))

  instance_states = ["pending", "running", "stopping", "stopped"]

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

# The cluster's tag. The cloud controller reads it from its own instance, and sees only the instances that have it. It
# need not be the name that the kubeconfig gives the cluster.

locals {
  control_plane_tags = [for instance in data.aws_instance.control_plane : coalesce(instance.tags, {})]
  found_cluster_tags = toset(flatten([
    for tags in local.control_plane_tags : [
      for key, value in tags : key == "KubernetesCluster" ? value : trimprefix(key, "kubernetes.io/cluster/")
      if key == "KubernetesCluster" || startswith(key, "kubernetes.io/cluster/")
    ]
  ]))
  cluster_tag = coalesce(var.cluster_tag, length(local.found_cluster_tags) == 1 ? one(local.found_cluster_tags) : var.cluster_name)

  # The controller accepts either form of the tag.
  cluster_tag_filters = {
    "tag-key"               = "kubernetes.io/cluster/${local.cluster_tag}"
    "tag:KubernetesCluster" = local.cluster_tag
  }
}

data "aws_security_groups" "tagged" {
  for_each = local.cluster_tag_filters

  filter {
    name   = "vpc-id"
    values = [data.aws_vpc.cluster.id]
  }

  filter {
    name   = each.key
    values = [each.value]
  }

  lifecycle {
    precondition {
      condition     = length(local.found_cluster_tags) == 0 || contains(local.found_cluster_tags, local.cluster_tag)
      error_message = "The control plane is tagged for ${join(" and ", local.found_cluster_tags)}, and not for ${local.cluster_tag}. Set cluster_tag to the name that its cloud controller uses."
    }
  }
}

# The other security groups. Instances are listed by group and never read one by one, so that a plan takes no longer for
# a large fleet, and does not fail because a worker has just been terminated.

data "aws_security_groups" "in_vpc" {
  for_each = {
    all       = {}
    own       = { group-name = "${local.name}-nodes" }
    karpenter = { "tag:karpenter.sh/discovery" = var.cluster_name }
  }

  dynamic "filter" {
    for_each = merge({ vpc-id = data.aws_vpc.cluster.id }, each.value)

    content {
      name   = filter.key
      values = [filter.value]
    }
  }
}

data "aws_instances" "by_group" {
  for_each = setunion(local.own_groups, local.tagged_groups, length(local.worker_filters) > 0 ? data.aws_security_groups.in_vpc["all"].ids : [])

  instance_state_names = local.instance_states

  filter {
    name   = "instance.group-id"
    values = [each.key]
  }
}

data "aws_instances" "cluster" {
  for_each = local.worker_filters

  instance_state_names = local.instance_states

  filter {
    name   = "vpc-id"
    values = [data.aws_vpc.cluster.id]
  }

  filter {
    name   = each.key
    values = each.value
  }
}

data "aws_security_group" "workers" {
  for_each = toset(concat(flatten(values(local.groups_by_worker)), coalesce(var.worker_security_group_ids, [])))

  id = each.key

  lifecycle {
    postcondition {
      condition     = self.vpc_id == data.aws_vpc.cluster.id
      error_message = "The security group ${each.key} is not in the control plane's VPC, ${data.aws_vpc.cluster.id}."
    }
  }
}

locals {
  # The group that nodes/ makes is found by its name, since the plan must be known before that group exists.
  own_groups    = toset(data.aws_security_groups.in_vpc["own"].ids)
  own_instances = toset(flatten([for id in local.own_groups : data.aws_instances.by_group[id].ids]))
  tagged_groups = setsubtract(flatten([for found in data.aws_security_groups.tagged : found.ids]), local.own_groups)

  # If the control plane has no tag, instances with a tag for cluster_name may well be another cluster's.
  worker_filters = merge(
    { for name, value in local.cluster_tag_filters : name => [value] if var.worker_security_group_ids == null && (var.cluster_tag != null || length(local.found_cluster_tags) > 0) },
    { for name in ["private-ip-address"] : name => var.worker_addresses if var.worker_security_group_ids == null && length(var.worker_addresses) > 0 },
  )
  workers = setsubtract(
    flatten([for found in data.aws_instances.cluster : found.ids]),
    setunion(local.own_instances, [for instance in data.aws_instance.control_plane : instance.instance_id]),
  )
  groups_by_instance = transpose({ for id, found in data.aws_instances.by_group : id => found.ids })
  groups_by_worker   = { for id in local.workers : id => lookup(local.groups_by_instance, id, []) }

  groups_on_control_plane = setunion(keys(data.aws_security_group.control_plane), local.control_plane_security_group_ids)

  # One group is enough to open a worker, and its others may be shared with unrelated machines. So each worker's best
  # group is taken: one that is tagged or named for the purpose, and then one that the control plane does not have.
  # Bastions and etcd's hosts can have the cluster's tag too, so groups that are named for those are passed over.
  group_ranks = {
    for id, group in data.aws_security_group.workers : id => sum([
      contains(local.tagged_groups, id) || can(regex("(?i)node|worker", group.name)) ? 0 : 4,
      contains(local.groups_on_control_plane, id) ? 2 : 0,
      contains(local.tagged_groups, id) ? 0 : 1,
    ]) if !can(regex("(?i)bastion|etcd", group.name))
  }
  ranked_groups_by_worker = [
    for ids in local.groups_by_worker : sort([for id in ids : "${local.group_ranks[id]} ${id}" if can(local.group_ranks[id])])
  ]
  derived_worker_group_ids = [for ranked in local.ranked_groups_by_worker : split(" ", ranked[0])[1] if length(ranked) > 0]
  worker_security_group_ids = setsubtract(
    coalesce(var.worker_security_group_ids, local.derived_worker_group_ids),
    setunion(local.control_plane_security_group_ids, local.own_groups),
  )

  # The cloud controller and the AWS Load Balancer Controller add their rules to an instance's one tagged group. If any
  # node has two, they update no balancer. So the nodes' group gets the tag only if no node has a tagged group beside it:
  # one that the pool attaches, that Karpenter selects, or that a running node has.
  tagged_groups_on_nodes = [
    for id in local.tagged_groups : id if anytrue([
      contains(var.node_security_group_ids, id),
      contains(data.aws_security_groups.in_vpc["karpenter"].ids, id),
      length(setintersection(local.own_instances, data.aws_instances.by_group[id].ids)) > 0,
    ])
  ]

  # Cluster API attaches a tagged group of its own to each machine that it launches.
  cluster_api_launches_nodes = var.user_data == null && anytrue([
    for tags in local.control_plane_tags : can(tags["sigs.k8s.io/cluster-api-provider-aws/role"])
  ])
  tag_security_group = length(local.tagged_groups_on_nodes) == 0 && !local.cluster_api_launches_nodes
}

check "one_tagged_security_group" {
  assert {
    condition     = var.user_data == null || length(setintersection(local.tagged_groups, var.node_security_group_ids)) < 2
    error_message = "Several of node_security_group_ids have the cluster's tag, so a cloud controller will update no balancer while the pool has nodes. Keep only one of ${join(", ", setintersection(local.tagged_groups, var.node_security_group_ids))}."
  }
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
  dns_record   = module.server.record_name

  cluster_tag        = local.cluster_tag
  tag_security_group = local.tag_security_group

  worker_security_group_ids = setsubtract(local.worker_security_group_ids, local.groups_on_control_plane)
  shared_security_group_ids = setintersection(local.worker_security_group_ids, local.groups_on_control_plane)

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
