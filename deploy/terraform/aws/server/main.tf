# What the server needs: permission to look instances up, an open port, and one name for all of its replicas.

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
  port = 10443

  has_balancer = !can(cidrhost("${var.server_name}/32", 0))
  has_record   = local.has_balancer && var.create_dns_record
  dns_name     = lower(var.server_name)

  opened_groups = [for id in var.control_plane_security_group_ids : id if var.create_control_plane_rules]

  statements = [
    # EC2 cannot limit this action to some instances.
    { Action = "ec2:DescribeInstances", Resource = ["*"] },
    { Action = "kms:Sign", Resource = compact([var.kms_key_arn]) },
    { Action = "sts:AssumeRole", Resource = var.assume_role_arns },
  ]
}

# Permissions

resource "aws_iam_role_policy" "server" {
  for_each = var.role_names

  # Roles are global, so clusters of the same name in two regions may share one.
  name = "${var.name}-${var.region}"
  role = each.key
  policy = jsonencode({
    Version   = "2012-10-17"
    Statement = [for statement in local.statements : merge(statement, { Effect = "Allow" }) if length(statement.Resource) > 0]
  })
}

# Firewall

resource "aws_vpc_security_group_ingress_rule" "server_from_nodes" {
  for_each = {
    for pair in setproduct(local.opened_groups, keys(var.client_security_group_ids)) :
    join(" from ", pair) => { group = pair[0], client = pair[1] }
  }

  security_group_id            = each.value.group
  referenced_security_group_id = var.client_security_group_ids[each.value.client]
  ip_protocol                  = "tcp"
  from_port                    = local.port
  to_port                      = local.port
}

resource "aws_vpc_security_group_ingress_rule" "server_from_balancer" {
  for_each = toset([for id in local.opened_groups : id if local.has_balancer])

  security_group_id            = each.key
  referenced_security_group_id = aws_security_group.balancer[0].id
  ip_protocol                  = "tcp"
  from_port                    = local.port
  to_port                      = local.port
}

resource "aws_security_group" "balancer" {
  count = local.has_balancer ? 1 : 0

  name        = "${var.name}-balancer"
  description = "The balancer in front of node-authorizer"
  vpc_id      = var.vpc_id
}

resource "aws_vpc_security_group_ingress_rule" "balancer_from_nodes" {
  for_each = { for key, id in var.client_security_group_ids : key => id if local.has_balancer }

  security_group_id            = aws_security_group.balancer[0].id
  referenced_security_group_id = each.value
  ip_protocol                  = "tcp"
  from_port                    = local.port
  to_port                      = local.port
}

resource "aws_vpc_security_group_egress_rule" "balancer_to_server" {
  for_each = toset([for id in var.control_plane_security_group_ids : id if local.has_balancer])

  security_group_id            = aws_security_group.balancer[0].id
  referenced_security_group_id = each.key
  ip_protocol                  = "tcp"
  from_port                    = local.port
  to_port                      = local.port
}

# Balancer

resource "aws_lb" "server" {
  count = local.has_balancer ? 1 : 0

  name               = var.name
  load_balancer_type = "network"
  internal           = true
  subnets            = var.subnet_ids
  security_groups    = [aws_security_group.balancer[0].id]

  # A node can then join while the replica in its own zone is down.
  enable_cross_zone_load_balancing = true
}

resource "aws_lb_target_group" "server" {
  count = local.has_balancer ? 1 : 0

  name        = var.name
  vpc_id      = var.vpc_id
  target_type = "instance"
  protocol    = "TCP"
  port        = local.port

  # The server checks that a request comes from one of the instance's own addresses.
  preserve_client_ip = true

  # A join takes at most 20 seconds by default, so there is no need to drain for the usual five minutes.
  deregistration_delay = 30

  health_check {
    protocol            = "HTTPS"
    path                = "/readyz"
    matcher             = "200"
    interval            = 10
    timeout             = 5
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

# TLS passes through, because the server verifies client certificates itself.
resource "aws_lb_listener" "server" {
  count = local.has_balancer ? 1 : 0

  load_balancer_arn = aws_lb.server[0].arn
  protocol          = "TCP"
  port              = local.port

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.server[0].arn
  }
}

resource "aws_lb_target_group_attachment" "control_plane" {
  for_each = { for address, id in var.instance_ids : address => id if local.has_balancer }

  target_group_arn = aws_lb_target_group.server[0].arn
  target_id        = each.value
  port             = local.port
}

data "aws_autoscaling_group" "control_plane" {
  for_each = toset([for name in var.autoscaling_groups : name if local.has_balancer])

  name = each.key

  lifecycle {
    postcondition {
      condition     = !strcontains(self.health_check_type, "ELB")
      error_message = "The Auto Scaling group ${each.key} uses its balancers' health checks, so it would terminate control-plane instances whenever node-authorizer was not ready. Leave it out of control_plane_autoscaling_groups."
    }
  }
}

resource "aws_autoscaling_attachment" "control_plane" {
  for_each = data.aws_autoscaling_group.control_plane

  autoscaling_group_name = each.key
  lb_target_group_arn    = aws_lb_target_group.server[0].arn
}

# DNS

# The zone is for the server's name alone. One for its parent domain would hide that domain's other names from the VPC.
resource "aws_route53_zone" "server" {
  count = local.has_record && var.dns_zone_id == null ? 1 : 0

  name    = local.dns_name
  comment = "The name of node-authorizer"

  vpc {
    vpc_id = var.vpc_id
  }

  lifecycle {
    # An apply leaves alone any other VPCs that you associate with the zone.
    ignore_changes = [vpc]

    precondition {
      condition     = var.vpc_has_dns
      error_message = "A private zone needs enableDnsSupport and enableDnsHostnames on ${var.vpc_id}. Turn both on, or set create_dns_record to false."
    }
  }
}

data "aws_route53_zone" "existing" {
  count = local.has_record && var.dns_zone_id != null ? 1 : 0

  zone_id = var.dns_zone_id

  lifecycle {
    # The provider would otherwise append the zone's name, and make a record that no node asks for.
    postcondition {
      condition     = endswith(".${local.dns_name}", ".${trimsuffix(self.name, ".")}")
      error_message = "${var.server_name} is not in the zone ${self.name}. Check server_name and dns_zone_id."
    }
  }
}

resource "aws_route53_record" "server" {
  count = local.has_record ? 1 : 0

  zone_id = one(concat(aws_route53_zone.server[*].zone_id, data.aws_route53_zone.existing[*].zone_id))
  name    = local.dns_name
  type    = "A"

  alias {
    name                   = aws_lb.server[0].dns_name
    zone_id                = aws_lb.server[0].zone_id
    evaluate_target_health = false
  }
}
