# The parent module checks these values and supplies their defaults.

variable "name" {
  description = "A name for the resources, of at most 32 letters, digits and dashes."
  type        = string
}

variable "server_name" {
  description = "The DNS name or IP address that nodes call."
  type        = string
}

variable "region" {
  description = "The cluster's region."
  type        = string
}

variable "vpc_id" {
  description = "The cluster's VPC."
  type        = string
}

variable "vpc_has_dns" {
  description = "Whether the VPC has DNS support and DNS host names turned on."
  type        = bool
}

variable "subnet_ids" {
  description = "The balancer's subnets, one in each of the control plane's zones."
  type        = list(string)
}

variable "instance_ids" {
  description = "The ID of each control-plane instance, by its address."
  type        = map(string)
}

variable "autoscaling_groups" {
  description = "The control plane's Auto Scaling groups."
  type        = set(string)
}

variable "role_names" {
  description = "The control plane's IAM roles."
  type        = set(string)
}

variable "kms_key_arn" {
  description = "The KMS key that the server may sign with, or null."
  type        = string
}

variable "assume_role_arns" {
  description = "Roles that the server may assume."
  type        = list(string)
}

variable "control_plane_security_group_ids" {
  description = "The control plane's security groups."
  type        = set(string)
}

variable "create_control_plane_rules" {
  description = "Whether to add rules to the control plane's security groups."
  type        = bool
}

variable "client_security_group_ids" {
  description = "The security groups that may call the server, under keys that are known before the apply."
  type        = map(string)
}

variable "create_dns_record" {
  description = "Whether to make server_name point at the balancer."
  type        = bool
}

variable "dns_zone_id" {
  description = "An existing Route 53 zone, or null to make one."
  type        = string
}
