// Runs HDFS and YARN on 127.0.0.1 until the standard input closes.
// Arguments: the directory for the daemons' data, and the directory for the client configuration (HADOOP_CONF_DIR).
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FilterFs;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

static final Map<String, String> SETTINGS = Map.ofEntries(
    Map.entry("dfs.replication", "1"),
    Map.entry("yarn.resourcemanager.hostname", "127.0.0.1"),
    Map.entry("yarn.resourcemanager.bind-host", "127.0.0.1"),
    Map.entry("yarn.resourcemanager.connect.max-wait.ms", "15000"),
    Map.entry("yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "200"),
    Map.entry("yarn.nodemanager.hostname", "127.0.0.1"),
    Map.entry("yarn.nodemanager.bind-host", "127.0.0.1"),
    Map.entry("yarn.nodemanager.env-whitelist", "JAVA_HOME,JAVA_TOOL_OPTIONS,PATH,SPARK_LOCAL_IP"),
    Map.entry("yarn.nodemanager.disk-health-checker.enable", "false"),
    // Large enough for the containers that conf/cluster.properties requests. The memory is not reserved.
    Map.entry("yarn.minicluster.yarn.nodemanager.resource.memory-mb", "65536"),
    Map.entry("yarn.log-aggregation-enable", "true"),
    Map.entry("yarn.log-aggregation.file-formats", "TFile"),
    Map.entry("yarn.scheduler.capacity.root.queues", "default"),
    Map.entry("yarn.scheduler.capacity.root.default.capacity", "100"),
    Map.entry("yarn.scheduler.capacity.maximum-am-resource-percent", "0.5"));

// Without libhadoop, the NodeManager starts a chmod process for each unpacked file, which takes minutes.
public static class NioLocalFileSystem extends FilterFs {
    NioLocalFileSystem(URI uri, Configuration configuration) throws IOException, URISyntaxException {
        super(createFileSystem(uri, new Configuration()));
    }

    @Override
    public void setPermission(org.apache.hadoop.fs.Path path, FsPermission permission) throws IOException {
        Files.setAttribute(Path.of(path.toUri().getPath()), "unix:mode", (int) permission.toShort());
    }
}

void main(String[] arguments) throws Exception {
    Thread.currentThread().setContextClassLoader(NioLocalFileSystem.class.getClassLoader());
    System.setProperty("test.build.data", arguments[0]);
    var configuration = new YarnConfiguration();
    SETTINGS.forEach(configuration::set);
    configuration.set("fs.AbstractFileSystem.file.impl", NioLocalFileSystem.class.getName());
    try (var hdfs = new MiniDFSCluster.Builder(configuration).build();
            var yarn = new MiniYARNCluster("yarn", 1, 1, 1)) {
        hdfs.waitActive();
        yarn.init(configuration);
        yarn.start();
        if (!yarn.waitForNodeManagersToConnect(60_000)) {
            throw new TimeoutException("The NodeManager did not register within 60 s.");
        }
        writeClientConfiguration(new YarnConfiguration(yarn.getConfig()), Path.of(arguments[1]));
        IO.println("ready");
        System.in.readAllBytes();
    }
    System.exit(0);
}

void writeClientConfiguration(YarnConfiguration configuration, Path directory) throws IOException {
    // These keys name classes that are not on the containers' class path.
    configuration.unset("fs.AbstractFileSystem.file.impl");
    configuration.unset("net.topology.node.switch.mapping.impl");
    for (var name : List.of("core-site.xml", "yarn-site.xml")) {
        try (var writer = Files.newBufferedWriter(directory.resolve(name))) {
            configuration.writeXml(writer);
        }
    }
}
