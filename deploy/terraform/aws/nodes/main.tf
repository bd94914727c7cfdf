# What the nodes need: an identity for a rule to match, a firewall, and optionally a pool that launches them.

terraform {
  required_version = ">= 1.9"

  required_providers {
    aws = {
      source  = "hashicorp/aws"
      version = "~> 6.0"
    }
  }
}

locals {
  instance_profile = one(concat(aws_iam_instance_profile.nodes[*].name, data.aws_iam_instance_profile.existing[*].name))

  cluster_tag_key = "kubernetes.io/cluster/${var.cluster_tag}"

  # A group that workers share with the control plane is opened no further than the control plane's own.
  control_plane_groups = setunion(var.control_plane_security_group_ids, var.shared_security_group_ids)

  opened_groups        = [for id in local.control_plane_groups : id if var.create_control_plane_rules]
  opened_worker_groups = [for id in var.worker_security_group_ids : id if var.create_control_plane_rules]

  # What nodes may reach on the control plane. It is a list of ports, and not all traffic, to keep etcd closed.
  control_plane_ports = concat(
    [
      { protocol = "tcp", from = var.api_server_port, to = var.api_server_port },
      { protocol = "tcp", from = 10250, to = 10250 }, # The kubelet, for metrics-server
      { protocol = "tcp", from = 53, to = 53 },       # CoreDNS, with a CNI that has no tunnel
      { protocol = "udp", from = 53, to = 53 },
      { protocol = "tcp", from = 179, to = 179 },     # BGP
      { protocol = "tcp", from = 4240, to = 4240 },   # Cilium's health checks
      { protocol = "tcp", from = 5473, to = 5473 },   # Calico's Typha
      { protocol = "udp", from = 4789, to = 4789 },   # VXLAN, for Calico
      { protocol = "udp", from = 8472, to = 8472 },   # VXLAN, for Cilium and Flannel
      { protocol = "udp", from = 6081, to = 6081 },   # Geneve
      { protocol = "udp", from = 51820, to = 51821 }, # WireGuard, for Calico and Flannel
      { protocol = "udp", from = 51871, to = 51871 }, # WireGuard, for Cilium
      { protocol = "4", from = -1, to = -1 },         # IP in IP
      { protocol = "icmp", from = -1, to = -1 },
    ],
    var.extra_control_plane_ports,
  )

  # What nodes may reach on existing workers, whose pods listen on any port. etcd stays closed here too, in case one of
  # its hosts is taken for a worker.
  worker_ports = [
    { protocol = "tcp", from = 0, to = 2378 },
    { protocol = "tcp", from = 2381, to = 65535 },
    { protocol = "udp", from = 0, to = 65535 },
    { protocol = "4", from = -1, to = -1 },
    { protocol = "icmp", from = -1, to = -1 },
  ]
}

# Identity

# Only EC2 may assume the role. Anyone else who could would choose the session's name, and so pose as any instance.
resource "aws_iam_role" "nodes" {
  count = var.create_instance_profile ? 1 : 0

  # A profile's name may have 128 characters, and a role's only 64.
  name = (
    length(var.instance_profile) <= 64
    ? var.instance_profile
    : "${substr(var.instance_profile, 0, 55)}-${substr(sha256(var.instance_profile), 0, 8)}"
  )
  description = "Identifies Kubernetes nodes to node-authorizer"
  assume_role_policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [{ Effect = "Allow", Action = "sts:AssumeRole", Principal = { Service = "ec2.amazonaws.com" } }]
  })
}

resource "aws_iam_instance_profile" "nodes" {
  count = var.create_instance_profile ? 1 : 0

  name = var.instance_profile
  role = aws_iam_role.nodes[0].name
}

data "aws_iam_instance_profile" "existing" {
  count = var.create_instance_profile ? 0 : 1

  name = var.instance_profile
}

# Firewall

resource "aws_security_group" "nodes" {
  name        = "${var.name}-nodes"
  description = "Kubernetes nodes that join through node-authorizer"
  vpc_id      = var.vpc_id

  # The controllers read only the key. With the value "owned", a tool that deletes the cluster would take the group too.
  tags = merge(
    { "karpenter.sh/discovery" = var.cluster_name },
    var.tag_security_group ? { (local.cluster_tag_key) = "shared" } : {},
  )
}

# Pods listen on any port, and the API server calls kubelets and webhooks, so the cluster's machines may send anything.
resource "aws_vpc_security_group_ingress_rule" "nodes_from_cluster" {
  for_each = merge(
    { nodes = aws_security_group.nodes.id },
    { for id in setunion(local.control_plane_groups, var.node_security_group_ids, var.worker_security_group_ids) : id => id },
  )

  security_group_id            = aws_security_group.nodes.id
  referenced_security_group_id = each.value
  ip_protocol                  = "-1"
}

resource "aws_vpc_security_group_egress_rule" "nodes_to_anywhere" {
  for_each = toset(["ipv4", "ipv6"])

  description       = "To the cluster, registries and the internet"
  security_group_id = aws_security_group.nodes.id
  cidr_ipv4         = each.key == "ipv4" ? "0.0.0.0/0" : null
  cidr_ipv6         = each.key == "ipv6" ? "::/0" : null
  ip_protocol       = "-1"
}

resource "aws_vpc_security_group_ingress_rule" "control_plane_from_nodes" {
  for_each = {
    for pair in setproduct(local.opened_groups, distinct(local.control_plane_ports)) :
    join(" ", [pair[0], pair[1].protocol, pair[1].from, pair[1].to]) => merge(pair[1], { group = pair[0] })
  }

  security_group_id            = each.value.group
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = each.value.protocol
  from_port                    = each.value.from
  to_port                      = each.value.to
}

# This matters only if the control plane's egress is restricted.
resource "aws_vpc_security_group_egress_rule" "control_plane_to_nodes" {
  for_each = toset(local.opened_groups)

  security_group_id            = each.key
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "-1"
}

resource "aws_vpc_security_group_ingress_rule" "workers_from_nodes" {
  for_each = {
    for pair in setproduct(local.opened_worker_groups, local.worker_ports) :
    join(" ", [pair[0], pair[1].protocol, pair[1].from, pair[1].to]) => merge(pair[1], { group = pair[0] })
  }

  security_group_id            = each.value.group
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = each.value.protocol
  from_port                    = each.value.from
  to_port                      = each.value.to
}

resource "aws_vpc_security_group_egress_rule" "workers_to_nodes" {
  for_each = toset(local.opened_worker_groups)

  security_group_id            = each.key
  referenced_security_group_id = aws_security_group.nodes.id
  ip_protocol                  = "-1"
}

# Pool

data "aws_ami" "nodes" {
  count = var.pool == null ? 0 : 1

  include_deprecated = true

  filter {
    name   = "image-id"
    values = [var.pool.image]
  }
}

data "aws_ec2_instance_type" "nodes" {
  count = var.pool == null ? 0 : 1

  instance_type = var.pool.instance_type
}

resource "aws_launch_template" "nodes" {
  count = var.pool == null ? 0 : 1

  name                   = "${var.name}-nodes"
  image_id               = var.pool.image
  instance_type          = var.pool.instance_type
  key_name               = var.pool.key_name
  user_data              = base64encode(var.pool.user_data)
  update_default_version = true

  iam_instance_profile {
    name = local.instance_profile
  }

  # With one hop, a pod that is not on the host's network cannot read the instance's proof of identity.
  metadata_options {
    http_endpoint               = "enabled"
    http_tokens                 = "required"
    http_put_response_hop_limit = 1
  }

  network_interfaces {
    device_index                = 0
    associate_public_ip_address = var.pool.public_ip
    delete_on_termination       = true
    security_groups             = setunion([aws_security_group.nodes.id], var.node_security_group_ids)
  }

  # Under any name but the image's own, this would add a second disk and leave the root disk unencrypted.
  block_device_mappings {
    device_name = data.aws_ami.nodes[0].root_device_name

    ebs {
      encrypted             = true
      volume_type           = "gp3"
      volume_size           = var.pool.disk_size
      delete_on_termination = true
    }
  }

  dynamic "tag_specifications" {
    for_each = ["instance", "volume"]

    content {
      resource_type = tag_specifications.value
      tags          = merge({ Name = var.pool.name }, var.pool.tags, { (local.cluster_tag_key) = "owned" })
    }
  }

  lifecycle {
    # length() counts characters and EC2 counts bytes, so measure the encoded form, which has six bits to a character.
    precondition {
      condition     = floor(length(replace(base64encode(var.pool.user_data), "=", "")) * 6 / 8) <= 16384
      error_message = "user_data is over EC2's limit of 16384 bytes."
    }

    precondition {
      condition     = contains(data.aws_ec2_instance_type.nodes[0].supported_architectures, data.aws_ami.nodes[0].architecture)
      error_message = "node_image is for ${data.aws_ami.nodes[0].architecture}, which ${var.pool.instance_type} cannot run. Set instance_type to one that can."
    }

    precondition {
      condition     = length(local.cluster_tag_key) <= 128
      error_message = "cluster_name may have at most 106 characters, so that the tag kubernetes.io/cluster/NAME fits in EC2's limit."
    }
  }
}

# There is no instance_refresh block, so a new image or user data reaches only the instances that are launched later.
resource "aws_autoscaling_group" "nodes" {
  count = var.pool == null ? 0 : 1

  name                = var.pool.name
  vpc_zone_identifier = var.pool.subnet_ids
  min_size            = var.pool.min_size
  max_size            = var.pool.max_size
  desired_capacity    = max(var.pool.initial_size, var.pool.min_size)

  # Rebalancing would terminate nodes without draining them, for example after the control plane's subnets changed.
  suspended_processes = ["AZRebalance"]

  launch_template {
    id      = aws_launch_template.nodes[0].id
    version = aws_launch_template.nodes[0].latest_version
  }

  # The first nodes call the server as soon as they boot. If its name did not exist yet, their resolver could remember
  # that for 15 minutes.
  depends_on = [var.dns_record, aws_vpc_security_group_egress_rule.nodes_to_anywhere]

  lifecycle {
    # Once the pool exists, its size belongs to an autoscaler or an operator.
    ignore_changes = [desired_capacity]
  }
}
