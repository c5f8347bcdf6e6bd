import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.jdbc.JdbcCatalog;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.ee10.servlet.ServletHolder;
import org.eclipse.jetty.http.UriCompliance;
import org.eclipse.jetty.server.HttpConfiguration;
import org.eclipse.jetty.server.HttpConnectionFactory;
import org.eclipse.jetty.server.Server;
import org.eclipse.jetty.server.ServerConnector;

/**
 * Serves Iceberg's reference REST servlet on 127.0.0.1. Iceberg's own launcher binds every
 * interface, and has one catalog for each JVM.
 *
 * <p>Each line of standard input is a command, which gets one line of standard output. "start
 * DIRECTORY" serves a new catalog and prints its port, and "stop DIRECTORY" closes it. The JVM
 * exits at the end of the input, so it never outlives its parent.
 */
public final class LoopbackRestServer {
  private record RunningCatalog(JdbcCatalog catalog, Server server) {}

  private static final Configuration HADOOP_CONFIGURATION = new Configuration();

  public static void main(String[] args) throws Exception {
    // The default file system adds a .crc file to each file, which tests would count as an orphan.
    HADOOP_CONFIGURATION.set("fs.file.impl", "org.apache.hadoop.fs.RawLocalFileSystem");
    var catalogs = new HashMap<Path, RunningCatalog>();
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    try {
      for (String line = input.readLine(); line != null; line = input.readLine()) {
        String[] command = line.split(" ", 2);
        Path directory = Path.of(command[1]);
        if (command[0].equals("start")) {
          RunningCatalog running = startCatalog(directory);
          catalogs.put(directory, running);
          System.out.println(running.server().getURI().getPort());
        } else {
          RunningCatalog running = catalogs.remove(directory);
          running.server().stop();
          running.catalog().close();
          System.out.println("stopped");
        }
      }
    } catch (Exception | LinkageError error) {
      error.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  private static RunningCatalog startCatalog(Path directory) throws Exception {
    var catalog = new JdbcCatalog();
    catalog.setConf(HADOOP_CONFIGURATION);
    catalog.initialize(
        "rest",
        Map.of(
            "uri", "jdbc:sqlite:" + directory.resolve("rest-catalog.db"),
            "warehouse", "file://" + directory.resolve("warehouse"),
            "clients", "1", // SQLite has one writer.
            "jdbc.synchronous", "off",
            "jdbc.schema-version", "V1")); // V1 adds views.

    // A path has %1F between the levels of a namespace, and %2F or %25 in some table names.
    var http = new HttpConfiguration();
    http.setUriCompliance(UriCompliance.UNSAFE);
    var context = new ServletContextHandler();
    context.getServletHandler().setDecodeAmbiguousURIs(true);
    var servlet = new RESTCatalogServlet(new RESTCatalogAdapter(catalog));
    context.addServlet(new ServletHolder(servlet), "/*");

    var server = new Server();
    var connector = new ServerConnector(server, new HttpConnectionFactory(http));
    connector.setHost("127.0.0.1");
    server.addConnector(connector);
    server.setHandler(context);
    server.start();
    return new RunningCatalog(catalog, server);
  }
}
