# Stands in for the user's own ~/.vagrant.d/Vagrantfile: no KVM, and no way out of the lab.
Vagrant.configure("2") do |config|
  config.vm.boot_timeout = 900
  config.vm.provider :libvirt do |libvirt|
    libvirt.driver = "qemu"
    libvirt.cpu_mode = "custom"
    libvirt.cpu_model = "qemu64"
    libvirt.graphics_type = "none"
    libvirt.video_type = "none"
    libvirt.video_vram = 0
    libvirt.management_network_address = "203.0.113.0/25"
    libvirt.management_network_mode = "open"
    libvirt.random model: "random"
  end
end
